/* A double of Caliper. Its classes do not call its C functions. */
#include "caliper.h"

APART void cali_begin_region(const char *) { WORK(); }
APART void cali_end_region(const char *) { WORK(); }
APART void cali_begin_phase(const char *) { WORK(); }
APART void cali_end_phase(const char *) { WORK(); }
APART void cali_begin_comm_region(const char *) { WORK(); }
APART void cali_end_comm_region(const char *) { WORK(); }
APART void cali_begin_string(uint64_t, const char *) { WORK(); }
APART void cali_begin_int(uint64_t, int) { WORK(); }
APART void cali_end(uint64_t) { WORK(); }

namespace cali {
APART Function::Function(const char *) { WORK(); }
APART Function::~Function() { WORK(); }
APART ScopeAnnotation::ScopeAnnotation(const char *) { WORK(); }
APART ScopeAnnotation::~ScopeAnnotation() { WORK(); }
APART Loop::Loop(const char *) : level(1) { WORK(); }
APART Loop::~Loop() { end(); WORK(); }
APART void Loop::end() { level = 0; WORK(); }
APART Annotation &Annotation::begin() { begin(Variant()); WORK(); return *this; }
APART Annotation &Annotation::begin(const Variant &) { WORK(); return *this; }
APART void Annotation::end() { WORK(); }
}
