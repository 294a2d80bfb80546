// A CUDA driver, runtime and cuBLAS that launch no kernel, for the real host code of ONNX Runtime's
// CUDA provider and of our backends to run on.
//
// Device memory is host memory, and copies, memsets and host functions really happen, also in a
// replayed graph. Each call adds a line to a log, and what real CUDA would refuse or get wrong adds
// one that starts with "fault". Nothing here is evidence of a GPU's results or speed.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

using Text = std::string;
using Guard = std::lock_guard<std::recursive_mutex>;
using std::to_string;

constexpr int NOT_SUPPORTED = 801, OUT_OF_MEMORY = 2, CAPTURE_UNSUPPORTED = 900;

struct Block { size_t size; bool pinned, ours; };  // "ours" come from the driver, not the runtime
struct Kernel { Text name; bool has_image; };
struct Work { Text line; std::function<void()> action; };

struct World {
  std::recursive_mutex lock;
  std::map<Text, long> settings{{"memory", 16L << 30}, {"driver", 13020}, {"devices", 2},
                                {"sm", atol(getenv("NULL_CUDA_SM"))}};
  Text log;
  std::map<const char *, Block> blocks;
  std::map<const void *, Kernel> kernels;
  std::map<void *, std::vector<Work>> graphs;     // finished captures and their executable copies
  std::map<void *, std::vector<Work>> capturing;  // by stream
  long used = 0, handles = 0x1000;
};

// Never destroyed, since libraries call in from their own static destructors.
World &world() { static World *the = new World; return *the; }
long setting(const char *name) { return world().settings.at(name); }
void note(const Text &line) { Guard guard(world().lock); world().log += line + "\n"; }
int fault(const Text &what, int status = 1) { note("fault " + what); return status; }
template <class Handle> int make(Handle *handle) {
  Guard guard(world().lock);
  *handle = (Handle)(world().handles += 16);
  return 0;
}

thread_local std::vector<CUcontext> contexts;
thread_local int current_device, captures_here;

int outside_capture(const char *call) {
  return captures_here ? fault(Text(call) + " during a capture", CAPTURE_UNSUPPORTED) : 0;
}

int in_context(const char *call) { return contexts.empty() ? fault(Text(call) + " with no context") : 0; }

const Block *block_of(const void *address, size_t size) {
  Guard guard(world().lock);
  auto after = world().blocks.upper_bound((const char *)address);
  if (after == world().blocks.begin()) return nullptr;
  auto &[start, block] = *--after;
  return (const char *)address + size <= start + block.size ? &block : nullptr;
}

bool on_device(const void *address, size_t size) {
  auto block = block_of(address, size);
  return !size || (block && !block->pinned);
}

// Runs work now, or records it if its stream is being captured.
int enqueue(void *stream, const Text &line, std::function<void()> action = [] {}) {
  {
    Guard guard(world().lock);
    if (auto found = world().capturing.find(stream); found != world().capturing.end()) {
      found->second.push_back({line, action});
      return 0;
    }
  }
  if (captures_here) return fault("the graph misses work on another stream: " + line);
  note(line);
  action();
  return 0;
}

// Our own blocks start as NaN, to show a missing memset. ONNX Runtime's start as zeros, which then
// stand for the results of its kernels.
int allocate(void **address, size_t size, bool pinned, bool ours = false) {
  Guard guard(world().lock);
  if (int status = outside_capture("an allocation")) return status;
  if (!pinned && world().used + (long)size > setting("memory")) return OUT_OF_MEMORY;
  if (posix_memalign(address, 256, size + 1)) return OUT_OF_MEMORY;
  memset(*address, ours && !pinned ? 0xff : 0, size);
  world().blocks[(char *)*address] = {size, pinned, ours};
  world().used += pinned ? 0 : size;
  note((pinned ? "pin " : "allocate ") + to_string(size));
  return 0;
}

int release(void *address) {
  Guard guard(world().lock);
  if (!address) return 0;
  auto found = world().blocks.find((char *)address);
  if (found == world().blocks.end()) return fault("a free of memory that is not allocated");
  world().used -= found->second.pinned ? 0 : found->second.size;
  world().blocks.erase(found);
  free(address);
  return outside_capture("a free");
}

// Copies `height` runs of `width` bytes. A replay checks again that the memory is still there.
int copy(void *stream, cudaMemcpyKind kind, void *to, const void *from, size_t width,
         size_t height = 1, size_t to_pitch = 0, size_t from_pitch = 0) {
  size_t to_size = to_pitch * (height - 1) + width, from_size = from_pitch * (height - 1) + width;
  bool inferred = kind == cudaMemcpyDefault;
  bool up = inferred ? !on_device(from, 1) : kind == cudaMemcpyHostToDevice;
  bool down = inferred ? !on_device(to, 1) : kind == cudaMemcpyDeviceToHost;
  const Block *pinned = block_of(up ? from : to, width);
  bool captured = captures_here;
  // What ONNX Runtime staged for a captured copy must still be there at every replay.
  Text staged = captured && up && pinned && !pinned->ours ? Text((const char *)from, width) : "";
  if (height > 1 && (width > to_pitch || width > from_pitch)) return fault("a copy wider than its pitch");
  Text line = (up ? "upload " : down ? "download " : "copy ") + to_string(width * height);
  return enqueue(stream, pinned ? line : line + " pageable", [=] {
    if (!(down || on_device(to, to_size)) || !(up || on_device(from, from_size)))
      return (void)fault("a copy outside device memory");
    if (captured && !block_of(up ? from : to, width))
      return (void)fault("a replay uses host memory that is not pinned");
    if (memcmp(from, staged.data(), staged.size())) return (void)fault("a replay reads stale host memory");
    for (size_t run = 0; run < height; ++run)
      memmove((char *)to + run * to_pitch, (const char *)from + run * from_pitch, width);
  });
}

int fill(void *stream, void *to, int value, size_t width, size_t height = 1, size_t pitch = 0) {
  return enqueue(stream, "memset " + to_string(width * height), [=] {
    if (!on_device(to, pitch * (height - 1) + width)) return (void)fault("a memset outside device memory");
    for (size_t run = 0; run < height; ++run) memset((char *)to + run * pitch, value, width);
  });
}

int launch(const void *function, dim3 grid, dim3 block, void *stream) {
  Kernel kernel;
  { Guard guard(world().lock); kernel = world().kernels[function]; }
  size_t threads = (size_t)block.x * block.y * block.z;
  if (!kernel.has_image) return fault("no code for this GPU in " + kernel.name);
  if (!(grid.x && grid.y && grid.z && threads) || grid.y > 65535 || grid.z > 65535 || threads > 1024)
    return fault("an invalid launch of " + kernel.name);
  return enqueue(stream, "kernel " + kernel.name);
}

int wait(const char *call) { note("wait"); return outside_capture(call); }

// A module is a list of images. Machine code runs on later GPUs of its family, and PTX on any.
bool has_image(const char *module) {
  auto field = [](const char *at, auto type) { memcpy(&type, at, sizeof type); return type; };
  const char *image = module + field(module + 6, uint16_t{});
  const char *end = image + field(module + 8, uint64_t{});
  for (; image < end; image += field(image + 4, uint32_t{}) + field(image + 8, uint64_t{})) {
    long target = field(image + 28, uint32_t{}), sm = setting("sm");
    bool ptx = field(image, uint16_t{}) == 1;
    if (target <= sm && (ptx || target / 10 == sm / 10)) return true;
  }
  return false;
}

cudaDeviceProp properties() {
  cudaDeviceProp p{};
  long sm = setting("sm");
  strcpy(p.name, "Null GPU");
  p.major = sm / 10, p.minor = sm % 10;
  p.totalGlobalMem = setting("memory");
  p.multiProcessorCount = sm == 80 ? 108 : sm == 90 ? 132 : 170;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = (sm == 80 ? 163 : sm == 90 ? 227 : 99) << 10;
  p.sharedMemPerMultiprocessor = p.sharedMemPerBlockOptin + 1024;
  p.warpSize = 32, p.maxThreadsPerBlock = 1024, p.maxThreadsPerMultiProcessor = sm > 90 ? 1536 : 2048;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536, p.l2CacheSize = 40 << 20;
  p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024, p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX, p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  return p;
}

int attribute(int *value, int which) {
  cudaDeviceProp p = properties();
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = p.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = p.sharedMemPerMultiprocessor; break;
    case cudaDevAttrMaxGridDimX: *value = p.maxGridSize[0]; break;
    case cudaDevAttrL2CacheSize: *value = p.l2CacheSize; break;
    case cudaDevAttrWarpSize: *value = p.warpSize; break;
    default: return fault("unknown device attribute " + to_string(which), NOT_SUPPORTED);
  }
  return 0;
}

struct Configuration { dim3 grid, block; size_t shared; void *stream; };
thread_local Configuration configuration;
std::map<void *, void *> &blas_streams() { static auto *the = new std::map<void *, void *>; return *the; }

}  // namespace

// Each body is an expression that gives a status. The headers check the signatures.
#define RUNTIME(signature, ...) extern "C" cudaError_t signature { return (cudaError_t)(__VA_ARGS__); }
#define DRIVER(signature, ...) extern "C" CUresult signature { return (CUresult)(__VA_ARGS__); }
#define IN_CONTEXT(signature, ...) DRIVER(signature, in_context(__func__) ?: (__VA_ARGS__))
#define PLAIN(signature, ...) extern "C" int signature { return (__VA_ARGS__); }
#define PRODUCT(name) PLAIN(name(void *handle), enqueue(blas_streams()[handle], "kernel " #name))

// What the tests call.
extern "C" const char *null_take_log() {
  static Text taken;
  Guard guard(world().lock);
  taken = std::move(world().log), world().log.clear();
  return taken.c_str();
}
extern "C" long null_exchange(const char *name, long value) {
  std::swap(world().settings.at(name), value);
  return value;
}
extern "C" long null_live_bytes() { return world().used; }
extern "C" long null_live_objects() { return world().blocks.size() + world().graphs.size(); }
PLAIN(null_on_device(const void *address, size_t size), on_device(address, size))
PLAIN(null_unknown(const char *name), fault(Text("unknown call ") + name, NOT_SUPPORTED))

// What compiled CUDA code calls.
extern "C" bool *__cudaRegisterFatBinary(const char **wrapper) { return new bool(has_image(wrapper[1])); }
PLAIN(__cudaRegisterFunction(bool *module, const void *function, char *, const char *name),
      world().kernels[function] = {name, *module}, 0)
PLAIN(__cudaRegisterFatBinaryEnd(), 0)
PLAIN(__cudaRegisterVar(), 0)
PLAIN(__cudaUnregisterFatBinary(), 0)
PLAIN(__cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream),
      configuration = {grid, block, shared, stream}, 0)
PLAIN(__cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream),
      *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared,
      *stream = configuration.stream, 0)
PLAIN(__cudaGetKernel(const void **kernel, const void *function), *kernel = function, 0)
PLAIN(__cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **, size_t, void *stream),
      launch(f, grid, block, stream))

// The runtime.
extern "C" const char *cudaGetErrorName(cudaError_t) { return "nullCudaError"; }
extern "C" const char *cudaGetErrorString(cudaError_t status) {
  return status == OUT_OF_MEMORY ? "out of memory" : "see the faults in the log";
}
RUNTIME(cudaGetLastError(), 0)
RUNTIME(cudaPeekAtLastError(), 0)
RUNTIME(cudaGetDeviceCount(int *count), *count = setting("devices"), 0)
RUNTIME(cudaGetDevice(int *device), *device = current_device, 0)
RUNTIME(cudaSetDevice(int device), current_device = device, 0)
RUNTIME(cudaDriverGetVersion(int *version), *version = setting("driver"), 0)
RUNTIME(cudaRuntimeGetVersion(int *version), *version = CUDART_VERSION, 0)
RUNTIME(cudaGetDeviceProperties(cudaDeviceProp *p, int), *p = properties(), 0)
RUNTIME(cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int), attribute(value, which))
RUNTIME(cudaMemGetInfo(size_t *left, size_t *total), *total = setting("memory"), *left = *total - world().used, 0)
RUNTIME(cudaMalloc(void **address, size_t size), allocate(address, size, false))
RUNTIME(cudaMallocHost(void **address, size_t size), allocate(address, size, true))
RUNTIME(cudaFree(void *address), release(address))
RUNTIME(cudaFreeHost(void *address), release(address))
RUNTIME(cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind), copy(0, kind, to, from, size))
RUNTIME(cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind, cudaStream_t stream),
        copy(stream, kind, to, from, size))
RUNTIME(cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset, cudaMemcpyKind),
        memcpy(to, (const char *)symbol + offset, size), wait(__func__))
RUNTIME(cudaMemset(void *to, int value, size_t size), fill(0, to, value, size))
RUNTIME(cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream), fill(stream, to, value, size))
RUNTIME(cudaDeviceSynchronize(), wait(__func__))
RUNTIME(cudaStreamSynchronize(cudaStream_t), wait(__func__))
RUNTIME(cudaStreamCreate(cudaStream_t *stream), make(stream))
RUNTIME(cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned), make(stream))
RUNTIME(cudaStreamDestroy(cudaStream_t), 0)
RUNTIME(cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status),
        *status = (cudaStreamCaptureStatus)world().capturing.count(stream), 0)
RUNTIME(cudaEventCreate(cudaEvent_t *event), make(event))
RUNTIME(cudaEventCreateWithFlags(cudaEvent_t *event, unsigned), make(event))
RUNTIME(cudaEventDestroy(cudaEvent_t), 0)
RUNTIME(cudaEventRecord(cudaEvent_t, cudaStream_t), outside_capture(__func__))
RUNTIME(cudaEventSynchronize(cudaEvent_t), wait(__func__))
RUNTIME(cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t), *milliseconds = 1, 0)
// ONNX Runtime frees its staging buffers from a host function, which a replay would do again.
RUNTIME(cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void *data),
        outside_capture(__func__) ?: (function(data), 0))
RUNTIME(cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **, size_t, cudaStream_t stream),
        launch(f, grid, block, stream))
RUNTIME(cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **),
        launch(f, c->gridDim, c->blockDim, c->stream))
RUNTIME(cudaFuncSetAttribute(const void *, cudaFuncAttribute which, int value),
        which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > (long)properties().sharedMemPerBlockOptin)
RUNTIME(cudaFuncGetAttributes(cudaFuncAttributes *a, const void *),
        *a = {}, a->maxThreadsPerBlock = 1024, a->ptxVersion = a->binaryVersion = setting("sm"), 0)
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned),
        *blocks = 2, 0)

// cuBLAS.
extern "C" const char *cublasGetStatusName(int) { return "nullCublasError"; }
extern "C" const char *cublasGetStatusString(int) { return "see the faults in the log"; }
PLAIN(cublasCreate_v2(void **handle), make(handle))
PLAIN(cublasLtCreate(void **handle), make(handle))
PLAIN(cublasSetStream_v2(void *handle, void *stream), blas_streams()[handle] = stream, 0)
PLAIN(cublasGetMathMode(void *, int *mode), *mode = 0, 0)
PLAIN(cublasSetMathMode(), 0)
PLAIN(cublasDestroy_v2(), 0)
PLAIN(cublasLtDestroy(), 0)
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasSgeam)

// The driver.
extern "C" CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t,
                                     CUdriverProcAddressQueryResult *) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (Text(name) + "_v2").c_str()) ?: dlsym(self, name);
  return CUDA_SUCCESS;
}
DRIVER(cuInit(unsigned), 0)
DRIVER(cuGetErrorName(CUresult, const char **name), *name = "NULL_CUDA_ERROR", 0)
DRIVER(cuGetErrorString(CUresult, const char **text), *text = "see the faults in the log", 0)
DRIVER(cuGetExportTable(const void **, const CUuuid *), NOT_SUPPORTED)  // NVRTC then keeps no cache
DRIVER(cuDriverGetVersion(int *version), *version = setting("driver"), 0)
DRIVER(cuDeviceGetCount(int *count), *count = setting("devices"), 0)
DRIVER(cuDeviceGet(CUdevice *device, int index), *device = index, 0)
DRIVER(cuDeviceGetName(char *name, int, CUdevice), strcpy(name, properties().name), 0)
DRIVER(cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice), attribute(value, which))
DRIVER(cuDeviceTotalMem(size_t *size, CUdevice), *size = setting("memory"), 0)
DRIVER(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device), *context = (CUcontext)(device + 1L), 0)
DRIVER(cuCtxPushCurrent(CUcontext context), contexts.push_back(context), 0)
DRIVER(cuCtxGetCurrent(CUcontext *context), *context = contexts.empty() ? nullptr : contexts.back(), 0)
IN_CONTEXT(cuCtxPopCurrent(CUcontext *context), *context = contexts.back(), contexts.pop_back(), 0)
IN_CONTEXT(cuStreamCreate(CUstream *stream, unsigned), make(stream))
IN_CONTEXT(cuStreamSynchronize(CUstream), wait(__func__))
IN_CONTEXT(cuEventCreate(CUevent *event, unsigned), make(event))
IN_CONTEXT(cuEventDestroy(CUevent), 0)
IN_CONTEXT(cuEventRecord(CUevent, CUstream), outside_capture(__func__))
IN_CONTEXT(cuEventSynchronize(CUevent), wait(__func__))
IN_CONTEXT(cuMemAlloc(CUdeviceptr *address, size_t size), allocate((void **)address, size, false, true))
IN_CONTEXT(cuMemHostAlloc(void **address, size_t size, unsigned), allocate(address, size, true, true))
IN_CONTEXT(cuMemFree(CUdeviceptr address), release((void *)address))
IN_CONTEXT(cuMemFreeHost(void *address), release(address))
IN_CONTEXT(cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream),
           fill(stream, (void *)to, value, size))
IN_CONTEXT(cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height,
                             CUstream stream),
           fill(stream, (void *)to, value, width, height, pitch))
IN_CONTEXT(cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream),
           copy(stream, cudaMemcpyHostToDevice, (void *)to, from, size))
IN_CONTEXT(cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream),
           copy(stream, cudaMemcpyDeviceToHost, to, (void *)from, size))
IN_CONTEXT(cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
           copy(stream, cudaMemcpyDeviceToDevice, (void *)to, (void *)from, size))
// Only the earlier commit that the `host` benchmark compares with calls this one.
IN_CONTEXT(cuMemcpy2DAsync(const CUDA_MEMCPY2D *c, CUstream stream),
           copy(stream, cudaMemcpyDeviceToDevice, (void *)c->dstDevice, (void *)c->srcDevice,
                c->WidthInBytes, c->Height, c->dstPitch, c->srcPitch))
IN_CONTEXT(cuMemcpy3DAsync(const CUDA_MEMCPY3D *c, CUstream stream),
           c->Depth != 1 ? fault("a copy of several planes") :
           copy(stream, cudaMemcpyDeviceToDevice, (void *)c->dstDevice, (void *)c->srcDevice,
                c->WidthInBytes, c->Height, c->dstPitch, c->srcPitch))
IN_CONTEXT(cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data),
           enqueue(stream, "function", [=] { function(data); }))
DRIVER(cuLibraryLoadData(CUlibrary *library, const void *, CUjit_option *, void **, unsigned,
                         CUlibraryOption *, void **, unsigned),
       make(library))
DRIVER(cuLibraryUnload(CUlibrary), 0)
DRIVER(cuLibraryGetKernel(CUkernel *kernel, CUlibrary, const char *name),
       make(kernel), world().kernels[*kernel] = {name, true}, 0)
IN_CONTEXT(cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **, void **),
           launch(f, {c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ},
                  c->hStream))

// Graphs. ONNX Runtime's own capture is left unknown, since its graphs are never freed.
extern "C" CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  Guard guard(world().lock);
  note("capture"), world().capturing[stream], ++captures_here;
  return CUDA_SUCCESS;
}
extern "C" CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  Guard guard(world().lock);
  make(graph), world().graphs[*graph] = world().capturing.extract(stream).mapped(), --captures_here;
  return CUDA_SUCCESS;
}
extern "C" CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long) {
  Guard guard(world().lock);
  make(executable), world().graphs[*executable] = world().graphs.at(graph);
  return CUDA_SUCCESS;
}
extern "C" CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  note("replay");
  for (auto &work : world().graphs.at(executable)) enqueue(stream, work.line, work.action);
  return CUDA_SUCCESS;
}
extern "C" CUresult cuGraphDestroy(CUgraph graph) {
  Guard guard(world().lock);
  return world().graphs.erase(graph) ? CUDA_SUCCESS : (CUresult)fault("a graph destroyed twice");
}
DRIVER(cuGraphExecDestroy(CUgraphExec executable), cuGraphDestroy((CUgraph)executable))
