// One translation unit for all CPU kernels, because each would spend most of its build parsing ATen's headers.
#include "joint_kernels.h"
#include "lattice_kernels.h"
#include "logit_kernels.h"
