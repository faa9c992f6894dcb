/* Four threads. Calls that the program makes inside regions and tasks, among those that the runtime makes for itself. */
#include <omp.h>

static volatile int sink;
static omp_lock_t lock;

static __attribute__((noinline)) void locked(void)
{
	omp_set_lock(&lock);
	omp_unset_lock(&lock);
}

int main(void)
{
	omp_init_lock(&lock);
	for (int i = 0; i < 10; i++) {
#pragma omp parallel num_threads(4)
		{
#pragma omp critical
			sink++;
			/* The body's last call, so a jump whose return address is in the runtime. */
#pragma omp barrier
		}
	}
#pragma omp parallel num_threads(4)
	{
#pragma omp single
		{
			for (int i = 0; i < 5; i++) {
#pragma omp task
				{
					locked();
#pragma omp task
					locked();
#pragma omp taskwait
				}
			}
			/* The runtime opens a task group for this one. */
#pragma omp taskloop num_tasks(3)
			for (int i = 0; i < 6; i++)
				locked();
		}
#pragma omp parallel num_threads(1)
		locked();
	}
}
