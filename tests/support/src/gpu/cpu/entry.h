// Finds a kernel by its name. `KERNELS` has a `KERNEL(name)` for each.

using namespace unicomm::detail;

template <class Parameter>
size_t parameter_bytes(void (*)(Parameter)) {
    return sizeof(Parameter);
}

extern "C" size_t unicomm_cpu_argument_bytes(const char* wanted) {
#define KERNEL(name) \
    if (!std::strcmp(wanted, #name)) return parameter_bytes(name);
    KERNELS
#undef KERNEL
    return 0;
}

extern "C" int unicomm_cpu_launch(const char* wanted, unsigned blocks, unsigned threads,
                                  const void* argument) {
#define KERNEL(name) \
    if (!std::strcmp(wanted, #name)) return cpu::launch(name, blocks, threads, argument), 0;
    KERNELS
#undef KERNEL
    return 1;
}
