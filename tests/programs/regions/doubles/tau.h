#include <string>

#include "double.h"

void tauCreateFI(void **timer, const char *name, const char *type, unsigned long group, const char *group_name);
void tauCreateFI(void **timer, const std::string &name, const char *type, unsigned long group, const char *group_name);

extern "C" {
void Tau_init_initializeTAU(void);
void Tau_create_top_level_timer_if_necessary_task(int task);
void Tau_stop_top_level_timer_if_necessary(void);
void *Tau_get_profiler(const char *name, const char *type, unsigned long group, const char *group_name);
void *Tau_get_function_info(const char *name, const char *type, unsigned long group, const char *group_name);
void Tau_profile_c_timer(void **timer, const char *name, const char *type, unsigned long group, const char *group_name);
void Tau_profile_set_name(void *timer, const char *name);
void Tau_start_timer(void *timer, int phase, int task);
void Tau_stop_timer(void *timer, int task);
void Tau_lite_start_timer(void *timer, int phase);
void Tau_lite_stop_timer(void *timer);
void Tau_start(const char *name);
void Tau_stop(const char *name);
void Tau_pure_start_task(const char *name, int task);
void Tau_pure_stop_task(const char *name, int task);
void Tau_static_phase_start(const char *name);
void Tau_static_phase_stop(const char *name);
void Tau_dynamic_start(const char *name, int phase);
void Tau_dynamic_stop(const char *name, int phase);
void Tau_stop_current_timer(void);
unsigned long Tau_disable_all_groups(void);
unsigned long Tau_enable_all_groups(void);
}
