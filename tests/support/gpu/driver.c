/* CUDA's runtime and driver, for H100s whose memory is the host's. Kernels and graphs are left to device.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <driver_types.h>

typedef uint64_t word;
#define PYTHON(what, ...) python(what, (word[8]){__VA_ARGS__})
#define START if (start()) return 3
#define SUCCEEDS(name) int name() { return 0; }
#define NEW_HANDLE(name) int name(word *made) { START; activate(); *made = (word)calloc(1, 8); return 0; }

int (*python)(const char *, word *);
char *memory;
word capturing;
double clock_ms;
static word used[MAX_DEVICES], captures;
static int started_by, has_context[MAX_DEVICES];
static __thread int current, last_error;

void note(const char *event, const char *subject) {
    FILE *log = getenv("SIMULATED_GPU_LOG") ? fopen(getenv("SIMULATED_GPU_LOG"), "a") : 0;
    if (log) { fprintf(log, "%d %s cuda:%d %s\n", getpid(), event, current, subject); fclose(log); }
}
/* As with the real driver, a child is lost if it was forked after the first call. */
static int start(void) {
    if (!started_by) {
        started_by = getpid();
        memory = mmap(0, MAX_DEVICES * DEVICE_BYTES, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        note("init", "");
    }
    return started_by != getpid();
}
static void activate(void) { if (!has_context[current]++) note("context", ""); }
static int fail(int error) { return last_error = error; }
static int count(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return atoi(getenv("SIMULATED_GPU_COUNT"));
    int found = *visible && *visible != '-';
    while (*visible) found += *visible++ == ',';
    return found;
}
static int attribute(int which) {
    switch (which) {
        case 1: return 1024;     case 8: return 49152;   case 10: return 32;       case 12: case 82: return 65536;
        case 13: return 1980000; case 16: return 132;    case 36: return 2619000;  case 37: return 5120;
        case 38: return 1 << 20; case 39: return 2048;   case 75: return 9;        case 81: return 233472;
        case 97: return 232448;  default: return 0;
    }
}

int cudaGetDeviceCount(int *n) { START; *n = count(); return *n ? 0 : 100; }
int cudaGetDevice(int *device) { START; *device = current; return 0; }
int cudaSetDevice(int device) { START; if (device >= count()) return fail(101); current = device; activate(); return 0; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDeviceGetAttribute(int *value, int which) { *value = attribute(which); return 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    START;
    *p = (struct cudaDeviceProp){
        .name = "Simulated H100", .major = 9, .totalGlobalMem = DEVICE_BYTES, .maxThreadsPerBlock = attribute(1),
        .sharedMemPerBlock = attribute(8), .warpSize = attribute(10), .regsPerBlock = attribute(12),
        .multiProcessorCount = attribute(16), .memoryBusWidth = attribute(37), .l2CacheSize = attribute(38),
        .maxThreadsPerMultiProcessor = attribute(39), .sharedMemPerMultiprocessor = attribute(81),
        .regsPerMultiprocessor = attribute(82), .sharedMemPerBlockOptin = attribute(97), .pciBusID = device,
        .maxGridSize = {0x7fffffff, 65535, 65535}, .maxThreadsDim = {1024, 1024, 64}};
    p->uuid.bytes[0] = device;
    return 0;
}
int cudaMalloc(char **made, size_t size) {
    START; activate();
    size = (size + 0x1fffff) & ~0x1fffffUL;
    word offset = __sync_fetch_and_add(&used[current], size);
    *made = memory + current * DEVICE_BYTES + offset;
    return offset + size > DEVICE_BYTES ? fail(2) : 0;
}
int cudaHostAlloc(void **made, size_t size) { START; activate(); return posix_memalign(made, 4096, size); }
int cudaFreeHost(void *pointer) { free(pointer); return 0; }
int cudaMemGetInfo(size_t *left, size_t *all) { *all = DEVICE_BYTES; *left = *all - used[current]; return 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *a, char *pointer) {
    word device = (word)(pointer - memory) / DEVICE_BYTES;
    *a = (struct cudaPointerAttributes){device < MAX_DEVICES ? 2 : 0, device < MAX_DEVICES ? device : -2, pointer};
    return 0;
}
int cudaMemcpy(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return capturing ? fail(900) : cudaMemcpy(to, from, size); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
int cudaDeviceCanAccessPeer(int *can) { *can = 0; return 0; }
int cudaDeviceSynchronize(void) { START; activate(); return capturing ? fail(900) : 0; }
int cudaStreamSynchronize(word stream) { return capturing && stream == capturing ? fail(900) : 0; }
int cudaEventRecord(double *event) { *event = clock_ms; return 0; }
int cudaEventRecordWithFlags(double *event) { return cudaEventRecord(event); }
int cudaEventElapsedTime(float *ms, double *from, double *to) { note("timing", ""); *ms = *to - *from; return 0; }
NEW_HANDLE(cudaStreamCreate) NEW_HANDLE(cudaStreamCreateWithFlags) NEW_HANDLE(cudaStreamCreateWithPriority)
NEW_HANDLE(cudaEventCreate) NEW_HANDLE(cudaEventCreateWithFlags)
SUCCEEDS(cudaFree) SUCCEEDS(cudaHostRegister) SUCCEEDS(cudaHostUnregister) SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventSynchronize) SUCCEEDS(cudaThreadExchangeStreamCaptureMode) SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)

int cudaStreamBeginCapture(word stream) { note("capture", ""); capturing = stream; return PYTHON("capture", ++captures); }
int cudaStreamEndCapture(word stream, word *graph) { capturing = 0; *graph = captures; return 0; }
int cudaStreamIsCapturing(word stream, int *status) { *status = capturing && stream == capturing; return 0; }
int cudaStreamGetCaptureInfo(word stream, int *status, word *id, word *graph) {
    if (id) *id = captures;
    if (graph) *graph = captures;
    return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(word graph, void *nodes, size_t *n) { *n = 1; return 0; }
int cudaGraphInstantiateWithFlags(word *made, word graph) { *made = graph; return 0; }
int cudaGraphLaunch(word graph) { note("replay", ""); return PYTHON("replay", graph); }

/* An ATen kernel that has no stand-in fails as "operation not supported". */
SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration) SUCCEEDS(__cudaGetKernel)
int __cudaLaunchKernel() { return fail(801); }
int cudaLaunchKernel() { return fail(801); }

static int unsupported() { return 801; }
int cudaGetDriverEntryPointByVersion(const char *name, void **found, int version, word flags, int *status) {
    *found = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
    if (status) *status = 0;
    return 0;
}
int cuInit(void) { START; return 0; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int *n) { return cudaGetDeviceCount(n); }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int which) { return cudaDeviceGetAttribute(value, which); }
int cuGetErrorString(int error, const char **text) { *text = "refused by the simulated driver"; return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { *flags = 0; *active = !!has_context[device]; return 0; }
int cuDevicePrimaryCtxRetain(word *context, int device) { *context = device + 1; return 0; }
int cuCtxGetCurrent(word *context) { *context = has_context[current] ? current + 1 : 0; return 0; }
int cuCtxSetCurrent(word context) { return cudaSetDevice(context - 1); }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuCtxGetLimit(size_t *limit) { *limit = 0; return 0; }
int cuPointerGetAttribute(word *value, int which, word pointer) {
    *value = pointer;
    return pointer - (word)memory >= MAX_DEVICES * DEVICE_BYTES;
}
int cuStreamIsCapturing(word stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cuFuncGetAttribute(int *value, int which) { *value = which == 0 ? 1024 : which == 4 ? 32 : 0; return 0; }
int cuModuleLoad(word *made, word path) { return PYTHON("load_file", (word)made, current, path); }
int cuModuleLoadData(word *made, word image) { return PYTHON("load_image", (word)made, current, image); }
int cuModuleGetFunction(word *made, word module, word name) { return PYTHON("find", (word)made, module, name); }
int cuLaunchKernel(word function, unsigned x, unsigned y, unsigned z, int bx, int by, int bz, int shared, word stream,
                   word arguments) {
    return PYTHON("launch", function, current, x, y, z, arguments);
}
int cuLaunchKernelEx(unsigned *grid, word function, word arguments) {
    return PYTHON("launch", function, current, grid[0], grid[1], grid[2], arguments);
}
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuCtxSetLimit)
int cuPointerGetAttributes() { return 801; }

/* Hardware is invisible to a profiling hook, so its stand-ins must be too. */
#define WEAK __attribute__((weak)) void *
WEAK PyThreadState_Get(void); WEAK PyThreadState_EnterTracing(void *); WEAK PyThreadState_LeaveTracing(void *);
WEAK PyObject_Call(void *, void *, void *); WEAK PyCFunction_NewEx(void *, void *, void *);
static void *call_unseen(void *function, void *args, void *kwargs) {
    PyThreadState_EnterTracing(PyThreadState_Get());
    void *result = PyObject_Call(function, args, kwargs);
    PyThreadState_LeaveTracing(PyThreadState_Get());
    return result;
}
static struct { const char *name; void *call; int flags; const char *doc; } unseen_method = {"gpu", call_unseen, 3};
void *unseen(void *function) { return PyCFunction_NewEx(&unseen_method, function, 0); }
