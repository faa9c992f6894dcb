#include "double.h"

extern "C" {
int geopm_prof_region(const char *name, uint64_t hint, uint64_t *id);
int geopm_prof_enter(uint64_t id);
int geopm_prof_exit(uint64_t id);
int geopm_prof_epoch(void);

void Extrae_event(unsigned type, unsigned long long value);
void Extrae_nevent(unsigned count, unsigned *types, unsigned long long *values);
void Extrae_define_event_type(unsigned *type, const char *name, unsigned *count, unsigned long long *values, const char **labels);
void Extrae_shutdown(void);
void Extrae_restart(void);
void extrae_event_(const unsigned *type, const unsigned long long *value);

void MERIC_MeasureStart(const char *name);
double MERIC_MeasureStop(const char *name);
double MERIC_MeasureStopStart(const char *stop, const char *start);
void MERIC_IgnoreStart(void);
void MERIC_IgnoreStop(void);

void TIMEPROF_regionStart(const char *name);
double TIMEPROF_regionStop(const char *name);
}
