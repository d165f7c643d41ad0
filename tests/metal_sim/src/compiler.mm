#include "compiler.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "threads.h"

namespace sim {
namespace {

constexpr NSInteger kUnset = -1;

struct Compiled {
  const Library* library;  // null if the source did not compile
  std::string output;      // the path of the shared object, or the diagnostics
};

Compiled run_compiler(const std::string& source, const char* language) {
  const int in = memfd_create("source", MFD_CLOEXEC), out = memfd_create("output", MFD_CLOEXEC);
  if (pwrite(in, source.data(), source.size(), 0) != std::ssize(source)) {
    close(in);
    close(out);
    return {nullptr, "the compiler has no room for the source"};
  }
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, in, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, out, STDOUT_FILENO);
  const char* command[] = {METAL_SIM_PYTHON, "-IS",           METAL_SIM_COMPILE_SCRIPT,
                           METAL_SIM_CLANG,  METAL_SIM_CACHE, language,
                           nullptr};
  // A fixed environment: a test may have changed this process's, which would not affect Metal.
  const char* environment[] = {"PATH=/usr/bin:/bin", nullptr};
  pid_t child;
  int status = -1;
  if (posix_spawn(&child, command[0], &files, nullptr, const_cast<char**>(command),
                  const_cast<char**>(environment)) == 0) {
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  }
  posix_spawn_file_actions_destroy(&files);
  std::string output(static_cast<size_t>(lseek(out, 0, SEEK_END)), '\0');
  require(pread(out, output.data(), output.size(), 0) > 0, METAL_SIM_COMPILE_SCRIPT " did not run");
  close(in);
  close(out);
  if (status != 0) return {nullptr, output};

  output.erase(0, output.rfind('\n') + 1);  // drop any warnings: the path is the last line
  void* object = dlopen(output.c_str(), RTLD_NOW);
  if (!object) return {nullptr, dlerror()};
  auto* library = static_cast<Library*>(dlsym(object, "metal_sim_library"));
  library->scheduler = kScheduler;
  return {library, output};
}

Compiled compile(const std::string& source, const char* language) {
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::map<std::string, Compiled>;
  std::unique_lock lock(mutex);
  if (const auto found = known.find(language + source); found != known.end()) return found->second;
  lock.unlock();
  const Compiled compiled = run_compiler(source, language);
  lock.lock();
  return known[language + source] = compiled;
}

}  // namespace
}  // namespace sim

@interface SimLibrary : NSObject <MTLLibrary> {
 @public
  sim::Compiled compiled;
  bool cooperates;
}
@end

@interface SimFunction : NSObject <MTLFunction> {
 @public
  const sim::Kernel* kernel;
}
@end

@implementation SimFunction
@end

@implementation SimLibrary

- (id<MTLFunction>)newFunctionWithName:(NSString*)name {
  const sim::Library& library = *compiled.library;
  const auto found = std::find_if(library.begin, library.end, [&](const sim::Kernel* kernel) {
    return std::string_view(kernel->name) == name.UTF8String;
  });
  if (found == library.end) return nil;
  SimFunction* function = [SimFunction new];
  function->kernel = *found;
  return function;
}

@end

namespace sim {
namespace {

MTL4LibraryFunctionDescriptor* function_of(MTL4ComputePipelineDescriptor* descriptor) {
  auto* function =
      static_cast<MTL4LibraryFunctionDescriptor*>(descriptor.computeFunctionDescriptor);
  require(function.library && function.name, "a pipeline needs a library and a function's name");
  return function;
}

std::string archive_key(MTL4ComputePipelineDescriptor* descriptor) {
  MTL4LibraryFunctionDescriptor* function = function_of(descriptor);
  return static_cast<SimLibrary*>(function.library)->compiled.output + function.name.UTF8String;
}

SimPipeline* new_pipeline(const Kernel* kernel, NSUInteger asked, bool supports_icbs,
                          NSError** error) {
  const auto record = std::make_shared<Pipeline>();
  record->kernel = kernel;
  if (record->static_bytes() > kThreadgroupBytes) {
    return refuse(
        error, MTLLibraryErrorCompileFailure,
        text("threadgroup memory of ", record->static_bytes(), " exceeds ", kThreadgroupBytes));
  }
  require(asked <= kMaxThreads, "a pipeline cannot allow groups of ", asked, " threads");
  require(!asked || !kernel->max_threads || asked == kernel->max_threads, "the descriptor of ",
          kernel->name, " and its max_total_threads_per_threadgroup attribute disagree");

  record->supports_icbs = supports_icbs;
  record->needs_residency = record->supports_icbs && !controls.lenient;
  const auto most =
      record->supports_icbs ? static_cast<size_t>(controls.icb_max_threads) : kMaxThreads;
  record->max_threads = asked ?: kernel->max_threads ?: most;
  SimPipeline* pipeline = [SimPipeline new];
  pipeline->resource = record;
  return pipeline;
}

SimPipeline* new_pipeline(MTL4ComputePipelineDescriptor* descriptor, NSError** error) {
  MTL4LibraryFunctionDescriptor* wanted = function_of(descriptor);
  const std::string name = wanted.name.UTF8String;
  SimFunction* function = [[wanted.library newFunctionWithName:wanted.name] autorelease];
  if (!function) {
    return refuse(error, MTLLibraryErrorFunctionNotFound, "the library has no kernel " + name);
  }
  const MTLSize required = descriptor.requiredThreadsPerThreadgroup;
  require(required.width || !static_cast<SimLibrary*>(wanted.library)->cooperates, name,
          " has cooperative tensors, so its pipeline needs requiredThreadsPerThreadgroup");
  SimPipeline* pipeline = new_pipeline(function->kernel, descriptor.maxTotalThreadsPerThreadgroup,
                                       descriptor.supportIndirectCommandBuffers, error);
  if (pipeline) record_of<Pipeline>(pipeline)->required_group = required;
  return pipeline;
}

SimLibrary* new_library(NSString* text_given, const char* language, NSError** error) {
  require(text_given, "a library needs source");
  if (!controls.has_compiler) {
    return refuse(error, MTLLibraryErrorCompileFailure, "the compiler service cannot be reached");
  }
  std::string source = text_given.UTF8String;
  const bool cooperates =
      source.find("#include <MetalPerformancePrimitives") != std::string::npos &&
      source.find("cooperative_tensor") != std::string::npos;
  if (controls.matrix_layout && source.find("simdgroup_matrix") != std::string::npos) {
    source = "#define SIM_OTHER_MATRIX_LAYOUT\n" + source;
  }
  if (cooperates && controls.tensor_ops != 1) {
    source = text("#define SIM_TENSOR_OPS ", controls.tensor_ops.load(), "\n", source);
  }
  const Compiled compiled = compile(source, language);
  if (!compiled.library) return refuse(error, MTLLibraryErrorCompileFailure, compiled.output);
  SimLibrary* library = [SimLibrary new];
  library->compiled = compiled;
  library->cooperates = cooperates;
  return library;
}

}  // namespace

id<MTLLibrary> new_classic_library(NSString* source, MTLCompileOptions* options, NSError** error) {
  require(options.languageVersion == MTLLanguageVersion3_1,
          "the language version was left to its default, or is newer than macOS 14's");
  require(!options.fastMathEnabled, "fast math is on, and assumes no infinity or NaN");
  return new_library(source, "3.1", error);
}

id<MTLComputePipelineState> new_classic_pipeline(MTLComputePipelineDescriptor* descriptor,
                                                 NSError** error) {
  require(descriptor.computeFunction, "a pipeline needs a function");
  return new_pipeline(static_cast<SimFunction*>(descriptor.computeFunction)->kernel,
                      descriptor.maxTotalThreadsPerThreadgroup, false, error);
}

}  // namespace sim

@implementation SimPipeline

- (NSUInteger)maxTotalThreadsPerThreadgroup {
  return record_of<sim::Pipeline>(self)->max_threads;
}

- (NSUInteger)staticThreadgroupMemoryLength {
  return (record_of<sim::Pipeline>(self)->static_bytes() + 15) / 16 * 16;
}

- (BOOL)supportIndirectCommandBuffers {
  return record_of<sim::Pipeline>(self)->supports_icbs;
}

- (NSUInteger)threadExecutionWidth {
  return static_cast<NSUInteger>(sim::controls.simd_width);
}

@end

@implementation SimCompiler

- (id<MTLLibrary>)newLibraryWithDescriptor:(MTL4LibraryDescriptor*)descriptor
                                     error:(NSError**)error {
  MTLCompileOptions* options = descriptor.options;
  sim::require(options.languageVersion == MTLLanguageVersion4_0,
               "the language version was left to its default");
  sim::require(options.mathMode != sim::kUnset && options.mathFloatingPointFunctions != sim::kUnset,
               "a math option was left to its default, which is fast");
  sim::require(options.mathMode == MTLMathModeSafe, "relaxed math folds NaN * 0 to 0");
  return sim::new_library(descriptor.source, "4.0", error);
}

- (id<MTLComputePipelineState>)
    newComputePipelineStateWithDescriptor:(MTL4ComputePipelineDescriptor*)descriptor
                      compilerTaskOptions:(MTL4CompilerTaskOptions*)options
                                    error:(NSError**)error {
  if (serializer.get()) serializer.get()->keys.insert(sim::archive_key(descriptor));
  return sim::new_pipeline(descriptor, error);
}

@end

@implementation SimSerializer

- (BOOL)serializeAsArchiveAndFlushToURL:(NSURL*)url error:(NSError**)error {
  std::ofstream file(url.path.UTF8String);
  for (const std::string& key : std::exchange(keys, {})) file << key << '\n';
  if (!file.flush()) sim::refuse(error, 0, "the archive cannot be written");
  return file.good();
}

@end

@implementation SimArchive

- (id<MTLComputePipelineState>)newComputePipelineStateWithDescriptor:
                                   (MTL4ComputePipelineDescriptor*)descriptor
                                                               error:(NSError**)error {
  if (!keys.contains(sim::archive_key(descriptor))) return sim::refuse(error, 0, "not archived");
  return sim::new_pipeline(descriptor, error);
}

@end

// Descriptors

@implementation MTLCompileOptions
@synthesize languageVersion, fastMathEnabled, mathMode, mathFloatingPointFunctions;

- (instancetype)init {
  fastMathEnabled = YES;
  mathMode = static_cast<MTLMathMode>(sim::kUnset);
  mathFloatingPointFunctions = static_cast<MTLMathFloatingPointFunctions>(sim::kUnset);
  return self;
}

@end

@implementation MTLComputePipelineDescriptor
@synthesize computeFunction, maxTotalThreadsPerThreadgroup;

- (void)dealloc {
  [computeFunction release];
  [super dealloc];
}

@end

@implementation MTL4LibraryDescriptor
@synthesize source, options;

- (void)dealloc {
  [source release];
  [options release];
  [super dealloc];
}

@end

@implementation MTL4FunctionDescriptor
@end

@implementation MTL4LibraryFunctionDescriptor
@synthesize name, library;

- (void)dealloc {
  [name release];
  [library release];
  [super dealloc];
}

@end

@implementation MTL4PipelineDescriptor
@end

@implementation MTL4ComputePipelineDescriptor
@synthesize computeFunctionDescriptor, maxTotalThreadsPerThreadgroup, requiredThreadsPerThreadgroup,
    supportIndirectCommandBuffers;

- (void)dealloc {
  [computeFunctionDescriptor release];
  [super dealloc];
}

@end

@implementation MTL4PipelineDataSetSerializerDescriptor
@synthesize configuration;
@end

@implementation MTL4CompilerDescriptor
@synthesize pipelineDataSetSerializer;

- (void)dealloc {
  [pipelineDataSetSerializer release];
  [super dealloc];
}

@end
