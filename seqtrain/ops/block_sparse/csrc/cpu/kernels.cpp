// The CPU build's one translation unit, so that the vector headers are parsed once.
#include "product.h"
#include "weight_gradient.h"
