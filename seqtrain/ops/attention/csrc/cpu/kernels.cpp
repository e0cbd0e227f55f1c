// The CPU kernels, as one unit, because parsing at::vec takes most of a build.
#include "backward.h"
#include "forward.h"
