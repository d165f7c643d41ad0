#include "core/backend.h"
std::shared_ptr<ferrule::Backend> ferrule::open_cuda(int) { fail(Errc::Unavailable, "not written yet"); }
