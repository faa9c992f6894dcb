/* Every header whose records user space declares too. Each compilation starts with this, for layout_checks.c. */
#pragma once

#include "holds.h"
#include "records.h"
#include "sampler.h"

#include "readers/abi.h"
#include "readers/labels.h"
#include "readers/launch.h"
#include "readers/lifetime.h"
#include "readers/marker.h"
#include "readers/mpi.h"
#include "readers/parallel.h"
#include "readers/size.h"
#include "readers/value.h"
#include "readers/wait.h"
#include "readers/work.h"
