/* A double of TAU. Its first call starts a timer around the program, and at exit it stops every timer that still runs. */
#include "tau.h"

#include <map>

static void *running[2][64];
static int depth[2];

APART void tauCreateFI(void **timer, const char *, const char *, unsigned long, const char *)
{
	Tau_init_initializeTAU();
	if (!*timer)
		*timer = malloc(1);
}

APART void tauCreateFI(void **timer, const std::string &, const char *, unsigned long, const char *)
{
	Tau_init_initializeTAU();
	if (!*timer)
		*timer = malloc(1);
}

APART static void *timer_named(const std::string &name)
{
	static auto &timers = *new std::map<std::string, void *>;

	Tau_init_initializeTAU();
	if (!timers.count(name))
		tauCreateFI(&timers[name], name, "", 0, "");
	return timers[name];
}

APART void Tau_pure_start_task_string(const std::string name, int task)
{
	Tau_start_timer(timer_named(name), 0, task);
	WORK();
}

static void stop_all(void)
{
	while (depth[0])
		Tau_stop_timer(running[0][depth[0] - 1], 0);
}

extern "C" {
APART void Tau_init_initializeTAU(void)
{
	static int calls;

	if (!calls++) {
		Tau_create_top_level_timer_if_necessary_task(0);
		atexit(stop_all);
	}
}

/* Task 1 is a GPU's, which has no thread of its own. */
APART void Tau_create_top_level_timer_if_necessary_task(int task) { Tau_pure_start_task_string(".TAU application", task); }
APART void Tau_stop_top_level_timer_if_necessary(void) { if (depth[0] == 1) Tau_stop_current_timer(); WORK(); }

APART void *Tau_get_profiler(const char *name, const char *, unsigned long, const char *) { return timer_named(name); }
APART void *Tau_get_function_info(const char *name, const char *, unsigned long, const char *) { return timer_named(name); }
APART void Tau_profile_c_timer(void **timer, const char *name, const char *type, unsigned long group, const char *group_name)
{
	if (!*timer)
		*timer = Tau_get_profiler(name, type, group, group_name);
}
APART void Tau_profile_set_name(void *, const char *) { WORK(); }

APART void Tau_start_timer(void *timer, int, int task) { running[task][depth[task]++] = timer; }
APART void Tau_stop_timer(void *timer, int task) { if (running[task][--depth[task]] != timer) abort(); }
APART void Tau_lite_start_timer(void *timer, int phase) { Tau_start_timer(timer, phase, 0); }
APART void Tau_lite_stop_timer(void *timer) { Tau_stop_timer(timer, 0); }
APART void Tau_stop_current_timer(void) { Tau_stop_timer(running[0][depth[0] - 1], 0); WORK(); }

APART void Tau_pure_start_task_group(const char *name, int task, const char *) { Tau_start_timer(timer_named(name), 0, task); WORK(); }
APART void Tau_pure_start_task(const char *name, int task) { Tau_pure_start_task_group(name, task, ""); }
APART void Tau_pure_stop_task(const char *name, int task) { Tau_stop_timer(timer_named(name), task); WORK(); }
APART void Tau_pure_start(const char *name) { Tau_pure_start_task(name, 0); }
APART void Tau_pure_stop(const char *name) { Tau_pure_stop_task(name, 0); }
APART void Tau_start(const char *name) { Tau_pure_start(name); }
APART void Tau_stop(const char *name) { Tau_pure_stop(name); }
APART void Tau_static_phase_start(const char *name) { Tau_start_timer(timer_named(name), 1, 0); WORK(); }
APART void Tau_static_phase_stop(const char *name) { Tau_stop_timer(timer_named(name), 0); WORK(); }
APART void Tau_dynamic_start(const char *name, int phase) { Tau_start_timer(timer_named(name + std::string("[0]")), phase, 0); }
APART void Tau_dynamic_stop(const char *name, int) { Tau_stop_timer(timer_named(name + std::string("[0]")), 0); }
APART unsigned long Tau_disable_all_groups(void) { WORK(); return 0; }
APART unsigned long Tau_enable_all_groups(void) { WORK(); return 0; }

/* Fortran's */
APART void tau_profile_timer_(void **timer, const char *name, int length)
{
	if (!*timer)
		*timer = Tau_get_profiler(std::string(name, length).c_str(), "", 0, "");
}
APART void tau_profile_start_(void **timer) { Tau_lite_start_timer(*timer, 0); }
APART void tau_profile_stop_(void **timer) { Tau_lite_stop_timer(*timer); }
APART void tau_static_phase_start_(const char *name, int length) { Tau_static_phase_start(std::string(name, length).c_str()); }
APART void tau_static_phase_stop_(const char *name, int length) { Tau_static_phase_stop(std::string(name, length).c_str()); }
}
