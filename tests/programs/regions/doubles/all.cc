/* All the doubles, as one unit that compiles quickly. */
#include "caliper.cc"
#include "others.cc"
#include "scorep.cc"
#include "tau.cc"
