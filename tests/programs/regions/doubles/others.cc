/* Doubles of GEOPM, Extrae, MERIC and TIMEPROF. */
#include "others.h"

extern "C" {
/* GEOPM_DOUBLE is "absent" for a program that GEOPM did not start, and "idle" where it is loaded and does not measure. */
APART int geopm_prof_region(const char *name, uint64_t, uint64_t *id)
{
	const char *state = getenv("GEOPM_DOUBLE");

	if (state && !strcmp(state, "absent"))
		return -1;
	for (*id = 0; !state && *name; name++)
		*id = (uint32_t)(*id * 31 + *name);
	return 0;
}
APART int geopm_prof_enter(uint64_t) { WORK(); return 0; }
APART int geopm_prof_exit(uint64_t) { WORK(); return 0; }
APART int geopm_prof_epoch(void) { WORK(); return 0; }

/* While Extrae is not tracing, it reads no argument. Its Fortran functions do not call the C ones. */
APART void Extrae_event(unsigned, unsigned long long) { WORK(); }
APART void Extrae_nevent(unsigned, unsigned *, unsigned long long *) { WORK(); }
APART void Extrae_define_event_type(unsigned *, const char *, unsigned *, unsigned long long *, const char **) { WORK(); }
APART void Extrae_shutdown(void) { WORK(); }
APART void Extrae_restart(void) { WORK(); }
APART void extrae_event_(const unsigned *, const unsigned long long *) { WORK(); }
APART void extrae_shutdown_(void) { WORK(); }
APART void extrae_restart_(void) { WORK(); }
void extrae_define_event_type_(unsigned *, const char *, unsigned *, unsigned long long *, const char **)
	__attribute__((alias("Extrae_define_event_type")));

APART void MERIC_MeasureStart(const char *) { WORK(); }
APART double MERIC_MeasureStop(const char *) { WORK(); return 0; }
APART double MERIC_MeasureStopStart(const char *stop, const char *start) { MERIC_MeasureStop(stop); MERIC_MeasureStart(start); return 0; }
APART void MERIC_IgnoreStart(void) { WORK(); }
APART void MERIC_IgnoreStop(void) { WORK(); }

APART void TIMEPROF_regionStart(const char *) { WORK(); }
APART double TIMEPROF_regionStop(const char *) { WORK(); return 0; }
}
