#include <algorithm>
#include <bit>

#include "cuda/sum_planner.hpp"
#include "mpx/error.hpp"
#include "reduce/arguments.hpp"
#include "reduce/cuda/runtime.hpp"

namespace mpx::detail {
namespace gpu {
namespace {

constexpr std::size_t kLargestPage = std::size_t{64} << 10;

std::byte* bytes_at(void* data) { return static_cast<std::byte*>(data); }
const std::byte* bytes_at(const void* data) { return static_cast<const std::byte*>(data); }

Pass pass_of(const Source& source, std::size_t count, DType out, void* sink, StatusData* status) {
  return {run_of(source), count, bytes_at(sink), out, static_cast<std::uint8_t>(width(out)),
          status};
}

class CudaKernels final : public DeviceKernels {
 public:
  explicit CudaKernels(int device) : device_(device), queue_(device), sums_(queue_) {
    const OnDevice on(device_);
    transfers_ = make_stream();
    probe_ = make_event();
  }

  [[nodiscard]] int device() const override { return device_; }

  void prepare() override {
    const OnDevice on(device_);
    for (const Kernel& kernel :
         {move_kernel(), tree_kernel(), compress_kernel(), measure_kernel(2), measure_kernel(3),
          saturate_kernel(), encode_kernel(), decode_kernel(), checksum_kernel()})
      kernel.load();
    for (const FusedSum& fused : fused_sums()) fused.kernel.load();
    partials();
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    const OnDevice on(device_);
    const BesideCapture beside;
    void* memory = nullptr;
    cudaError_t result = cudaMalloc(&memory, bytes);
    if (result == cudaErrorMemoryAllocation && release_device_memory())
      result = cudaMalloc(&memory, bytes);
    if (result == cudaErrorMemoryAllocation) {
      throw Error(ErrorCode::system, "cannot allocate " + std::to_string(bytes) + " bytes on " +
                                         to_string(Device::cuda(device_)));
    }
    check(result, "cudaMalloc");
    // cudaFree waits for the device, so queued work never loses its memory.
    std::shared_ptr<std::byte> owner(bytes_at(memory), [device = device_](std::byte* start) {
      release_on(device, [&] { cudaFree(start); });
    });
    check(cudaMemsetAsync(memory, 0, bytes, transfers_.get()), "cudaMemsetAsync");
    check(cudaStreamSynchronize(transfers_.get()), "cudaStreamSynchronize");
    return owner;
  }

  // Registered, not allocated by CUDA, which would free it at a reset or at exit while the watching
  // thread still reads it.
  std::shared_ptr<Heartbeat> allocate_heartbeat() override {
    struct alignas(kLargestPage) Pages : Heartbeat {};
    const OnDevice on(device_);
    auto pages = std::make_unique<Pages>();
    check(cudaHostRegister(pages.get(), sizeof(Pages), cudaHostRegisterMapped), "cudaHostRegister");
    const std::shared_ptr<Pages> heartbeat(pages.release(), [device = device_](Pages* own) {
      release_on(device, [&] { cudaHostUnregister(own); });
      delete own;
    });
    check(cudaHostGetDevicePointer(reinterpret_cast<void**>(&heartbeat->on_device), heartbeat.get(),
                                   0),
          "cudaHostGetDevicePointer");
    return heartbeat;
  }

  void set_guard(StatusData* guard) override { queue_.set_guard(guard); }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    add_copy(Move::copy, {to}, from, bytes, stream);
  }

  void copy_if_flagged(void* to, const void* from, std::size_t bytes, const StatusData* status,
                       Stream stream) override {
    if (bytes == 0) return;
    queue_.describe().reads(status, sizeof *status).reads(from, bytes).writes(to, bytes);
    queue_.add({.to = bytes_at(to), .from = bytes_at(from), .if_flagged = status, .bytes = bytes},
               stream);
  }

  void store(float* to, Multiplier multiplier, Stream stream) override {
    if (multiplier.pointer() != nullptr) return copy(to, multiplier.pointer(), sizeof *to, stream);
    queue_.describe().writes(to, sizeof *to);
    queue_.add({.kind = Move::store,
                .word = std::bit_cast<std::uint32_t>(multiplier.value()),
                .to = bytes_at(to)},
               stream);
  }

  void zero(void* to, std::size_t bytes, Stream stream) override {
    queue_.describe().writes(to, bytes);
    queue_.add({.kind = Move::zero, .to = bytes_at(to), .bytes = bytes}, stream);
  }

  void clear(StatusData* status, Stream stream) override {
    zero(status, offsetof(StatusData, failed), stream);
  }

  void merge(StatusData* into, const StatusData* from, Stream stream) override {
    if (into == from) return;
    queue_.describe().reads(from, sizeof *from).adds_to(into, sizeof *into);
    queue_.add({.kind = Move::merge, .to = bytes_at(into), .from = bytes_at(from)}, stream);
  }

  void add(StatusData* into, const StatusData* from, Stream stream) override {
    queue_.describe().reads(from, sizeof *from).writes(into, sizeof *into);
    queue_.add({.kind = Move::add, .to = bytes_at(into), .from = bytes_at(from)}, stream);
  }

  void tick(const Tick& tick, Stream stream) override {
    Footprint& footprint = queue_.describe().writes(tick.heartbeat->on_device, sizeof(Heartbeat));
    if (tick.listen || tick.next_epoch)
      footprint.writes(&queue_.guard()->failed, 2 * sizeof(std::uint32_t));
    queue_.add({.kind = Move::tick,
                .listen = tick.listen,
                .next_epoch = tick.next_epoch,
                .word = tick.number,
                .to = bytes_at(tick.heartbeat->on_device),
                .bytes = tick.tag},
               stream);
  }

  void reduce(const Reduction& reduction, Stream stream) override {
    sums_.add(reduction, reduction.sum_squares ? partials() : nullptr, stream);
  }

  void compress(const Compression& compression, Stream stream) override {
    sums_.add(compression, stream);
  }

  void convert(const Conversion& job, Stream stream) override {
    if (job.source.dtype != job.out || !is_one(job.source.multiplier) || job.check_inf)
      return sums_.add(job, stream);
    Sinks sinks = job.sinks;
    std::replace(sinks.begin(), sinks.end(), const_cast<void*>(job.source.data),
                 static_cast<void*>(nullptr));
    if (sinks[0] == nullptr) std::swap(sinks[0], sinks[1]);
    if (sinks[0] != nullptr)
      add_copy(Move::guarded_copy, sinks, job.source.data, job.count * width(job.out), stream);
  }

  void measure(const Measurement& job, Stream stream) override {
    if (job.count == 0) return;
    const SourceRun source = run_of(job.source);
    Partials* const scratch = partials();
    queue_.describe()
        .reads(source.data, job.count * source.width)
        .reads(source.weight_at, sizeof(float))
        .reads(job.unit, sizeof *job.unit)
        .adds_to(job.total, sizeof *job.total);
    queue_.add(job, source, scratch, stream);
  }

  void saturate(const Saturation& job, Stream stream) override {
    Pass pass = pass_of(job.source, job.count, job.out, job.sink, job.status);
    pass.scale = job.scale;
    pass.largest = largest_value(job.out);
    pass.amax = job.amax;
    launch(saturate_kernel(), pass, kThreads, stream);
  }

  void encode(const BlockEncoding& job, Stream stream) override {
    Pass pass = pass_of(job.source, job.count, job.to.format.dtype, job.to.codes, job.status);
    pass.format = job.to.format;
    pass.scales = job.to.scales;
    launch(encode_kernel(), pass, threads_for_blocks_of(pass.format.block_size), stream);
  }

  void decode(const BlockDecoding& job, Stream stream) override {
    Pass pass =
        pass_of({job.from.codes, job.from.format.dtype}, job.count, job.out, job.sink, job.status);
    pass.format = job.from.format;
    pass.scales = job.from.scales;
    launch(decode_kernel(), pass, kThreads, stream);
  }

  void checksum(std::uint64_t* total, const ConstBuffer& buffer, Stream stream) override {
    const Checksum job = {bytes_at(buffer.data), buffer.count * width(buffer.dtype), total};
    flush();
    const OnDevice on(device_);
    checksum_kernel().launch(&job, tiles_of(job.bytes, kChecksumTile), stream, kThreads);
  }

  void flush() override { queue_.flush(); }

  void wait(Stream stream) override {
    flush();
    const OnDevice on(device_);
    check(cudaStreamSynchronize(handle_of(stream)), "cudaStreamSynchronize");
  }

  void wait_for_all() override {
    flush();
    const OnDevice on(device_);
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }

  void upload(void* to, const void* from, std::size_t bytes) override {
    transfer(to, from, bytes, cudaMemcpyHostToDevice);
  }
  void download(void* to, const void* from, std::size_t bytes) override {
    transfer(to, from, bytes, cudaMemcpyDeviceToHost);
  }

  [[nodiscard]] bool capturing(Stream stream) const override {
    const OnDevice on(device_);
    return capture_id(stream) != 0;
  }

  // An event can be recorded only on a stream of its own device. Asking for the stream's device
  // needs a newer driver.
  void check_stream(Stream stream) override {
    if (stream.handle == nullptr) return;
    const OnDevice on(device_);
    const cudaError_t result = cudaEventRecord(probe_.get(), handle_of(stream));
    if (result == cudaErrorInvalidResourceHandle)
      reject("the stream is not one of " + to_string(Device::cuda(device_)));
    check(result, "cudaEventRecord");
  }

  std::unique_ptr<Sequence> make_sequence() override { return gpu::make_sequence(device_); }
  std::unique_ptr<Timestamp> make_timestamp() override { return gpu::make_timestamp(device_); }

 private:
  Partials* partials() {
    if (!partials_) partials_ = allocate(sizeof(Partials));
    return reinterpret_cast<Partials*>(partials_.get());
  }

  void add_copy(Move::Kind kind, const Sinks& to, const void* from, std::size_t bytes,
                Stream stream) {
    if (bytes == 0) return;
    queue_.describe().reads(from, bytes).writes(to[0], bytes).writes(to[1], bytes);
    queue_.add({.kind = kind,
                .to = bytes_at(to[0]),
                .also_to = bytes_at(to[1]),
                .from = bytes_at(from),
                .bytes = bytes},
               stream);
  }

  void launch(const Kernel& kernel, const Pass& pass, unsigned threads, Stream stream) {
    flush();
    const OnDevice on(device_);
    kernel.launch(&pass, tiles_of(pass.count, threads * kPassElements), stream, threads);
  }

  void transfer(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
    if (bytes == 0) return;
    const OnDevice on(device_);
    const BesideCapture beside;
    check(cudaMemcpyAsync(to, from, bytes, kind, transfers_.get()), "cudaMemcpyAsync");
    check(cudaStreamSynchronize(transfers_.get()), "cudaStreamSynchronize");
  }

  int device_;
  LaunchQueue queue_;
  SumPlanner sums_;
  OwnedStream transfers_;  // It never waits for another.
  OwnedEvent probe_;
  std::shared_ptr<std::byte> partials_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<DeviceKernels> make_device_kernels(int device) {
  const int count = cuda_device_count();
  if (device < 0 || device >= count) {
    reject("there is no device " + to_string(Device::cuda(device)) + "; this process sees " +
           std::to_string(count));
  }
  return std::make_unique<gpu::CudaKernels>(device);
}

}  // namespace mpx::detail
