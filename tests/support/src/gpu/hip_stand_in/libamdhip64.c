// A stand-in for libamdhip64 that passes each call on to the stand-in for libcuda, whose rules it shares.
// It is built against a real HIP header, so the constants and layouts are those of that version.

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fputs("HIP requires " #condition "\n", stderr), abort()))

// The calls of libcuda go undeclared but for their result, and take the arguments that they are given.
#define CU(call, ...)                   \
    ({                                  \
        extern int call();              \
        enter();                        \
        (hipError_t) call(__VA_ARGS__); \
    })

enum { MOST_DEVICES = 4, MOST_UNCACHED = 64 };
static void* uncached[MOST_UNCACHED];
static _Atomic unsigned uncached_count;
static int count;
static void* contexts[MOST_DEVICES];
static unsigned flush_registers[MOST_DEVICES];
static _Thread_local int current;

static void enter(void) {
    extern int cuCtxSetCurrent();
    cuCtxSetCurrent(contexts[current]);
}

hipError_t hipInit(unsigned flags) {
    if (CU(cuInit, flags) != hipSuccess)
        return HIP_VERSION_MAJOR == 5 ? hipErrorInvalidDevice : hipErrorNoDevice;
    CU(cuDeviceGetCount, &count);
    for (int device = 0; device < count; device++) CU(cuDevicePrimaryCtxRetain, &contexts[device], device);
    return hipSuccess;
}

// A test can have HIP 5 pass for a later release of itself.
static int version(void) {
    const char* named = getenv("STAND_IN_HIP_5_VERSION");
    return named && HIP_VERSION_MAJOR == 5 ? atoi(named) : HIP_VERSION;
}

hipError_t hipRuntimeGetVersion(int* found) { return *found = version(), hipSuccess; }
const char* hipGetErrorString(hipError_t status) {
    return status == hipErrorOutOfMemory ? "out of memory" : "refused by the stand-in";
}
hipError_t hipGetLastError(void) { return hipSuccess; }
hipError_t hipGetDeviceCount(int* found) { return *found = count, hipSuccess; }
// Both leave the device current in libcuda too, where the stand-in for NCCL looks.
hipError_t hipGetDevice(int* device) { return *device = current, enter(), hipSuccess; }
hipError_t hipSetDevice(int device) {
    return REQUIRE(device >= 0 && device < count), current = device, enter(), hipSuccess;
}
hipError_t hipDeviceGetName(char* name, int room, int device) {
    return CU(cuDeviceGetName, name, room, device);
}
hipError_t hipDeviceGetUuid(hipUUID* uuid, int device) {
    if (getenv("STAND_IN_DESKTOP")) return strncpy(uuid->bytes, "XX", 16), hipSuccess;
    return CU(cuDeviceGetUuid_v2, uuid, device);
}
hipError_t hipDeviceGetPCIBusId(char* text, int room, int device) {
    return snprintf(text, room, "0000:%02x:00.0", device), hipSuccess;
}
hipError_t hipDeviceTotalMem(size_t* bytes, int device) { return CU(cuDeviceTotalMem_v2, bytes, device); }
hipError_t hipDeviceSynchronize(void) { return CU(cuCtxSynchronize); }

// The devices are of a kind that needs the flush.
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
    memset(properties, 0xff, sizeof *properties);
    strcpy(properties->gcnArchName, "gfx908:xnack-");
    properties->multiProcessorCount = 2;
    properties->hdpMemFlushCntl = &flush_registers[device];
    return hipSuccess;
}

hipError_t hipExtGetLinkTypeAndHopCount(int from, int to, uint32_t* link, uint32_t* hops) {
    enum { PCIE = 2, XGMI = 4 };
    int can;
    hipDeviceCanAccessPeer(&can, from, to);
    return *link = can && !getenv("STAND_IN_DESKTOP") ? XGMI : PCIE, *hops = 1, hipSuccess;
}

hipError_t hipDeviceCanAccessPeer(int* can, int from, int to) {
    return CU(cuDeviceGetP2PAttribute, can, 2, from, to);
}
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
    return CU(cuCtxEnablePeerAccess, contexts[peer], flags);
}

hipError_t hipMalloc(void** base, size_t bytes) { return CU(cuMemAlloc_v2, base, bytes); }
hipError_t hipExtMallocWithFlags(void** base, size_t bytes, unsigned flags) {
    enum { UNCACHED = 3 };
    REQUIRE(flags == hipDeviceMallocFinegrained || (flags == UNCACHED && version() >= 50731920));
    hipError_t status = hipMalloc(base, bytes);
    if (status == hipSuccess && flags == UNCACHED) uncached[uncached_count++ % MOST_UNCACHED] = *base;
    return status;
}
hipError_t hipHostMalloc(void** base, size_t bytes, unsigned flags) {
    REQUIRE(flags == (hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent));
    return CU(cuMemHostAlloc, base, bytes, 0);
}
hipError_t hipFree(void* base) { return CU(cuMemFree_v2, base); }
hipError_t hipHostFree(void* base) { return CU(cuMemFreeHost, base); }

// The numbers are libcuda's, for the kind of memory, its device, its base and its size.
static void ask(unsigned attribute, void* answer, const void* at) {
    CU(cuPointerGetAttributes, 1, &attribute, &answer, at);
}

int stand_in_is_uncached(const void* at) {
    void* base = NULL;
    ask(11, &base, at);
    for (int index = 0; index < MOST_UNCACHED; index++)
        if (base && uncached[index] == base) return 1;
    return 0;
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* about, const void* at) {
    unsigned kind = 0;
    memset(about, 0, sizeof *about);
    ask(2, &kind, at), ask(9, &about->device, at);
    if (kind == 0) return HIP_VERSION_MAJOR == 5 ? hipErrorInvalidValue : hipSuccess;
    // The type comes first, under a name that differs between versions.
    *(enum hipMemoryType*)about = kind == 2 ? hipMemoryTypeDevice : hipMemoryTypeHost;
    return hipSuccess;
}

// The real one writes 32 bits too.
hipError_t hipPointerGetAttribute(void* answer, hipPointer_attribute attribute, void* at) {
    uint64_t id = 0;
    REQUIRE(attribute == HIP_POINTER_ATTRIBUTE_BUFFER_ID);
    ask(7, &id, at);
    return *(uint32_t*)answer = id, id ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipMemGetAddressRange(void** base, size_t* size, void* at) {
    return ask(11, base, at), ask(12, size, at), hipSuccess;
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* base) {
    return CU(cuIpcGetMemHandle, handle, base);
}
hipError_t hipIpcOpenMemHandle(void** base, hipIpcMemHandle_t handle, unsigned flags) {
    return REQUIRE(flags == hipIpcMemLazyEnablePeerAccess), CU(cuIpcOpenMemHandle_v2, base, handle, 1);
}
hipError_t hipIpcCloseMemHandle(void* base) { return CU(cuIpcCloseMemHandle, base); }

hipError_t hipDeviceGetStreamPriorityRange(int* least, int* greatest) {
    return CU(cuCtxGetStreamPriorityRange, least, greatest);
}
hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority) {
    return REQUIRE(flags == hipStreamNonBlocking), CU(cuStreamCreateWithPriority, stream, 1, priority);
}
// Unlike CUDA, HIP may wait for the work that is on the stream.
hipError_t hipStreamDestroy(hipStream_t stream) {
    hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
    hipThreadExchangeStreamCaptureMode(&mode);
    CU(cuStreamSynchronize, stream);
    hipThreadExchangeStreamCaptureMode(&mode);
    return CU(cuStreamDestroy_v2, stream);
}
int hipGetStreamDeviceId(hipStream_t stream) {
    void* context;
    CU(cuStreamGetCtx, stream, &context);
    return (char*)context - (char*)contexts[0];
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    return CU(cuStreamBeginCapture_v2, stream, mode);
}
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
    return CU(cuStreamIsCapturing, stream, status);
}
hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id) {
    // Early releases refuse the default stream.
    if (!stream && HIP_VERSION_MAJOR == 5) return hipErrorUnknown;
    return CU(cuStreamGetCaptureInfo_v2, stream, status, id, NULL, NULL, NULL);
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
    return CU(cuStreamEndCapture, stream, graph);
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long flags) {
    return CU(cuGraphInstantiateWithFlags, executable, graph, flags);
}
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
    return CU(cuGraphLaunch, executable, stream);
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return CU(cuGraphDestroy, graph); }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return CU(cuGraphExecDestroy, executable); }
hipError_t hipStreamQuery(hipStream_t stream) { return CU(cuStreamQuery, stream); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return CU(cuStreamSynchronize, stream); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    return CU(cuStreamWaitEvent, stream, event, flags);
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
    return CU(cuThreadExchangeStreamCaptureMode, mode);
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
    return CU(cuEventCreate, event, flags);
}
hipError_t hipEventDestroy(hipEvent_t event) { return CU(cuEventDestroy_v2, event); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return CU(cuEventRecord, event, stream); }
hipError_t hipEventQuery(hipEvent_t event) { return CU(cuEventQuery, event); }

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    return REQUIRE(kind == hipMemcpyDefault), CU(cuMemcpyAsync, to, from, bytes, stream);
}
hipError_t hipMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                            size_t rows, hipMemcpyKind kind, hipStream_t stream) {
    hipError_t status = hipSuccess;
    for (size_t row = 0; row < rows && status == hipSuccess; row++)
        status = hipMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, kind, stream);
    return status;
}
hipError_t hipMemsetAsync(void* to, int byte, size_t bytes, hipStream_t stream) {
    return CU(cuMemsetD8Async, to, byte, bytes, stream);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    return CU(cuModuleLoadData, module, image);
}
hipError_t hipModuleUnload(hipModule_t module) { return CU(cuModuleUnload, module); }
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
    return CU(cuModuleGetFunction, function, module, name);
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned u,
                                 unsigned v, unsigned w, unsigned shared, hipStream_t stream,
                                 void** arguments, void** extra) {
    return CU(cuLaunchKernel, function, x, y, z, u, v, w, shared, stream, arguments, extra);
}

// The kernels are built for the CPU already, so what passes for a module only names them.
static size_t list_kernels(const char* source, char* code, size_t room) {
    static const char MARK[] = "UNICOMM_KERNEL void ";
    size_t used = 0;
    while ((source = strstr(source, MARK))) {
        source += strlen(MARK);
        int len = strcspn(source, "(");
        used += snprintf(code ? code + used : NULL, code ? room - used : 0, ".entry %.*s(", len, source);
    }
    return used + 1;
}

int hiprtcCreateProgram(const char** program, const char* source) { return *program = source, 0; }
int hiprtcCompileProgram(const char* program, int count, const char** options) {
    REQUIRE(!strcmp(options[count - 1], "--gpu-architecture=gfx908:xnack-"));
    return strstr(program, "UNICOMM_KERNEL") == NULL;
}
int hiprtcGetCodeSize(const char* program, size_t* size) { return *size = list_kernels(program, NULL, 0), 0; }
int hiprtcGetCode(const char* program, char* code) {
    return list_kernels(program, code, list_kernels(program, NULL, 0)), 0;
}
int hiprtcDestroyProgram(const char** program) { return 0; }
