// The classic path: MTLCommandQueue, and language 3.1. It uses nothing newer than macOS 14's SDK.
//
// It prepares nothing, so tapes and indirect command buffers are encoded as direct dispatches at
// each run. It has no native tensors.
#include "metal/backend.h"

#include "metal/classic/encoder.h"
#include "metal/kernel.h"
#include "metal/paths.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

namespace {

// With this many command buffers unfinished, asking for another blocks until the GPU ends one. Only
// a profile, or minutes of queued work, comes to that.
constexpr NSUInteger kMaxCommandBuffers = 2 * kMaxInFlight;

[[noreturn]] void refuse_on_classic(const std::string& what, const std::string& details = "") {
  fail(Errc::Unavailable, what, " needs Metal 4, and this device runs classic Metal; use macOS 26 ",
       "outside a virtual machine and without FERRULE_METAL=classic, or use plain tensors",
       details);
}

class ClassicCompiler final : public Compiler {
 public:
  explicit ClassicCompiler(id<MTLDevice> device) : device_(device) {}

  id<MTLComputePipelineState> pipeline(id<MTLLibrary> library, const std::string& entry,
                                       const GroupHints& hints) const override {
    MTLComputePipelineDescriptor* descriptor = [MTLComputePipelineDescriptor new];
    descriptor.computeFunction = [library newFunctionWithName:to_ns(entry)];
    if (!descriptor.computeFunction) fail(Errc::Compile, "the source has no kernel ", entry);
    descriptor.maxTotalThreadsPerThreadgroup = hints.most_threads;
    NSError* error = nil;
    id<MTLComputePipelineState> state =
        [device_ newComputePipelineStateWithDescriptor:descriptor
                                               options:MTLPipelineOptionNone
                                            reflection:nullptr
                                                 error:&error];
    return require(state, Errc::Compile, "a pipeline", error);
  }

 private:
  // macOS 14 has one switch for math, and its fast side assumes that there is no infinity or NaN.
  // A generated kernel names the approximate functions itself.
  id<MTLLibrary> compile(NSString* source, bool /*fast_math*/, NSError** error) const override {
    MTLCompileOptions* options = [MTLCompileOptions new];
    options.languageVersion = MTLLanguageVersion3_1;
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
    options.fastMathEnabled = NO;
#pragma clang diagnostic pop
    return [device_ newLibraryWithSource:source options:options error:error];
  }

  id<MTLDevice> device_;
};

class ClassicBackend final : public MetalBackend {
 public:
  explicit ClassicBackend(id<MTLDevice> device)
      : MetalBackend(device, "classic Metal", "metal3.1", std::make_shared<ClassicCompiler>(device),
                     std::make_unique<Residency>()),
        queue_{require([device newCommandQueueWithMaxCommandBufferCount:kMaxCommandBuffers],
                       Errc::Unavailable, "a command queue"),
               require([device newFence], Errc::Unavailable, "a fence")} {}

  TensorSupport tensor_support(const TensorLayout&) override {
    refuse_on_classic("a native tensor");
  }

  std::unique_ptr<NativeTensor> make_tensor(const Memory&, size_t, const TensorLayout&) override {
    refuse_on_classic("a native tensor");
  }

  std::unique_ptr<Executable> load(std::string_view image, const std::string& entry,
                                   const Signature& signature, bool fast_math) override {
    for (const Parameter& parameter : signature.parameters) {
      if (parameter.kind == Parameter::Kind::Tensor) refuse_on_classic(entry + "'s TensorArg");
    }
    return with_autorelease_pool([&] {
      id<MTLLibrary> library = library_of(std::string(image), fast_math);
      return std::make_unique<Kernel>(
          compiler_->pipeline(library, entry, GroupHints::of(signature)), entry, signature);
    });
  }

  std::shared_ptr<Prepared> prepare(const Batch&, Reuse) override { return nullptr; }

 private:
  // A source may include Metal 4's headers under an #if, so only a failure is refused.
  id<MTLLibrary> library_of(const std::string& source, bool fast_math) const {
    try {
      return compiler_->library(source, fast_math);
    } catch (const Error& error) {
      for (const char* header : {"<metal_tensor>", "<MetalPerformancePrimitives/"}) {
        if (source.find(header) == std::string::npos) continue;
        refuse_on_classic("a kernel with tensor types or TensorOps", concat("\n", error.what()));
      }
      throw;
    }
  }

  void encode(const Submission& submission, const Encoder::Context& context) override {
    ClassicEncoder(context, queue_).encode(submission);
  }

  ClassicEncoder::Queue queue_;
};

}  // namespace

std::unique_ptr<Backend> open_classic(id<MTLDevice> device) {
  return std::make_unique<ClassicBackend>(device);
}

API_AVAILABLE_END
}  // namespace ferrule::metal
