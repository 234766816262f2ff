// Makes the stand-in driver, to which this is linked, describe itself as one of CUDA 13 with a GPU that it supports.

#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>

CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = 9, CUDA_SUCCESS;
    __typeof__(&cuDeviceGetAttribute) stand_in = dlsym(dlopen(STAND_IN, RTLD_NOW), "cuDeviceGetAttribute");
    return stand_in(value, attribute, device);
}
