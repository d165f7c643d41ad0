// What ARC code needs and GCC's libobjc lacks: reference counts, autorelease pools and NSObject.
//
// The backend is compiled for the ObjFW ABI, the only ABI for which clang both allows ARC and sends
// messages as libobjc expects. That compatibility is undocumented, so clang's version is pinned.
#include "runtime.h"

#include <Block.h>
#include <objc/message.h>
#include <objc/runtime.h>
#include <unwind.h>

#include <vector>

namespace {

struct Pools {
  std::vector<id> objects;
  int depth = 0;
};

thread_local Pools pools;

struct BlockHeader {
  void* isa;
  int flags;
};

extern "C" void *_NSConcreteStackBlock[], *_NSConcreteMallocBlock[], *_NSConcreteGlobalBlock[];

bool is_block(id object) {
  const void* isa = reinterpret_cast<BlockHeader*>(object)->isa;
  return isa == _NSConcreteStackBlock || isa == _NSConcreteMallocBlock ||
         isa == _NSConcreteGlobalBlock;
}

// Debian's blocks runtime leaves the stack class in a block that it has copied to the heap, so test
// the BLOCK_NEEDS_FREE flag instead.
bool is_heap_block(id block) { return reinterpret_cast<BlockHeader*>(block)->flags & (1 << 24); }

// Calls .cxx_construct or .cxx_destruct, which clang generates for a class's C++ members, for the
// class of `object` and for each superclass.
void call_for_each_class(id object, SEL selector) {
  IMP called = nullptr;
  for (Class type = object_getClass(object); type; type = class_getSuperclass(type)) {
    const IMP found = method_getImplementation(class_getInstanceMethod(type, selector));
    if (found && found != called)
      reinterpret_cast<void (*)(id, SEL)>((void*)found)(object, selector);
    called = found;
  }
}

}  // namespace

void sim::require_pool() { require(pools.depth > 0, "this thread has no autorelease pool"); }

extern "C" {

id objc_retain(id object) {
  if (!object || !is_block(object)) return [object retain];
  return is_heap_block(object) ? static_cast<id>(_Block_copy(object)) : object;
}

void objc_release(id object) {
  if (!object || !is_block(object)) return [object release];
  if (is_heap_block(object)) _Block_release(object);
}

id objc_autorelease(id object) {
  sim::require_pool();
  pools.objects.push_back(object);
  return object;
}

void objc_storeStrong(id* place, id object) {
  objc_release(std::exchange(*place, objc_retain(object)));
}

id objc_retainBlock(id block) { return static_cast<id>(_Block_copy(block)); }
id objc_retainAutorelease(id object) { return objc_autorelease(objc_retain(object)); }
id objc_autoreleaseReturnValue(id object) { return objc_autorelease(object); }
id objc_retainAutoreleaseReturnValue(id object) { return objc_retainAutorelease(object); }
id objc_retainAutoreleasedReturnValue(id object) { return objc_retain(object); }

void* objc_autoreleasePoolPush() {
  ++pools.depth;
  return reinterpret_cast<void*>(pools.objects.size());
}

void objc_autoreleasePoolPop(void* mark) {
  while (pools.objects.size() > reinterpret_cast<size_t>(mark)) {
    id object = pools.objects.back();
    pools.objects.pop_back();
    objc_release(object);
  }
  --pools.depth;
}

IMP objc_msg_lookup_stret(id object, SEL selector) { return objc_msg_lookup(object, selector); }

// With --wrap, each ARC file registers itself here instead of with libobjc. Such a file defines no
// class, so libobjc accepts its module once the ABI version and the size are patched.
void libobjc_register_module(void* module) asm("__real___objc_exec_class");
void metal_sim_register_module(long* module) asm("__wrap___objc_exec_class");
void metal_sim_register_module(long* module) {
  module[0] = 8;
  module[1] = 4 * sizeof(long);
  libobjc_register_module(module);
}

// libobjc's exception personality routine never matches a C++ handler, so `catch` in a .mm file
// would not catch. Forward to the C++ routine.
_Unwind_Reason_Code __gxx_personality_v0(int, _Unwind_Action, uint64_t, _Unwind_Exception*,
                                         _Unwind_Context*);
_Unwind_Reason_Code __gnu_objc_personality_v0(int version, _Unwind_Action action, uint64_t kind,
                                              _Unwind_Exception* exception,
                                              _Unwind_Context* context) {
  return __gxx_personality_v0(version, action, kind, exception, context);
}

}  // extern "C"

@implementation NSObject

+ (instancetype)alloc {
  static const SEL construct = sel_registerName(".cxx_construct");
  sim::require_pool();
  NSObject* object = class_createInstance(self, 0);
  object->references_ = 1;
  call_for_each_class(object, construct);
  ++sim::controls.live_objects;
  return object;
}

+ (instancetype)new {
  return [[self alloc] init];
}

- (instancetype)init {
  return self;
}

- (instancetype)retain {
  __atomic_add_fetch(&references_, 1, __ATOMIC_RELAXED);
  return self;
}

- (oneway void)release {
  if (__atomic_sub_fetch(&references_, 1, __ATOMIC_ACQ_REL) == 0) [self dealloc];
}

- (instancetype)autorelease {
  return objc_autorelease(self);
}

- (void)dealloc {
  static const SEL destruct = sel_registerName(".cxx_destruct");
  sim::require_pool();
  call_for_each_class(self, destruct);
  object_dispose(self);
  --sim::controls.live_objects;
}

@end
