// The Metal 4 path: MTL4CommandQueue, argument tables, a residency set, and language 4.0.
#include "metal/backend.h"
#include "metal/metal4/allocators.h"
#include "metal/metal4/compiler.h"
#include "metal/metal4/encoder.h"
#include "metal/metal4/replay.h"
#include "metal/metal4/tensor.h"
#include "metal/paths.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

class Metal4Backend final : public MetalBackend {
 public:
  Metal4Backend(id<MTLDevice> device, const std::atomic<bool>& trusts_icbs)
      : MetalBackend(device, "Metal 4", "metal4.0", Metal4Compiler::shared(device),
                     std::make_unique<ResidencySet>(device)),
        queue_{require([device newMTL4CommandQueue], Errc::Unavailable, "a command queue"),
               require([device newCommandBuffer], Errc::Unavailable, "a command buffer"),
               ArgumentTable(device)},
        allocators_(device),
        trusts_icbs_(trusts_icbs) {
    [queue_.queue addResidencySet:ResidencySet::of(manager_).native()];
  }

  void trim() noexcept override {
    MetalBackend::trim();
    @autoreleasepool {
      allocators_.free_idle();
    }
  }

  TensorSupport tensor_support(const TensorLayout& layout) override {
    return with_autorelease_pool([&] { return support_for(device_, layout); });
  }

  std::unique_ptr<NativeTensor> make_tensor(const Memory& memory, size_t offset,
                                            const TensorLayout& layout) override {
    return with_autorelease_pool(
        [&] { return std::make_unique<Tensor>(manager_, new_tensor(memory, offset, layout)); });
  }

  std::unique_ptr<Executable> load(std::string_view image, const std::string& entry,
                                   const Signature& signature, bool fast_math) override {
    return with_autorelease_pool([&] {
      const auto& compiler = static_cast<const Metal4Compiler&>(*compiler_);
      id<MTLLibrary> library = compiler.library(std::string(image), fast_math);
      return std::make_unique<Metal4Kernel>(
          compiler, Metal4Compiler::descriptor(library, entry, GroupHints::of(signature)), entry,
          signature);
    });
  }

  std::shared_ptr<Prepared> prepare(const Batch& batch, Reuse reuse) override {
    return with_autorelease_pool([&]() -> std::shared_ptr<Prepared> {
      if (reuse != Reuse::Tape && trusts_icbs_) {
        if (auto icbs =
                IcbReplay::build(device_, manager_, limit_, batch, shared_report_->address)) {
          icbs->wants_optimizing = reuse == Reuse::OptimizedIndirect;
          return icbs;
        }
      }
      return std::make_shared<TableReplay>(device_, manager_, batch);
    });
  }

  Report finish(uint64_t serial) override {
    with_autorelease_pool([&] { allocators_.retire(serial); });
    return MetalBackend::finish(serial);
  }

 private:
  void encode(const Submission& submission, const Encoder::Context& context) override {
    const size_t commands =
        std::max<size_t>(submission.batch->commands.size(), submission.batch->dispatches);
    Metal4Encoder(context, queue_, manager_, allocators_.take(context.serial, commands))
        .encode(submission);
  }

  Metal4Encoder::Queue queue_;
  CommandAllocators allocators_;
  const std::atomic<bool>& trusts_icbs_;
};

}  // namespace

bool has_metal4(id<MTLDevice> device) { return [device supportsFamily:MTLGPUFamilyMetal4]; }

std::unique_ptr<Backend> open_metal4(id<MTLDevice> device, const std::atomic<bool>& trusts_icbs) {
  return std::make_unique<Metal4Backend>(device, trusts_icbs);
}

API_AVAILABLE_END
}  // namespace ferrule::metal
