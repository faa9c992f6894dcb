/* Which OpenMP region a call opens. User space is told of each new one, and puts a probe on its body. */
#include "readers/common.h"
#include "readers/parallel.h"

int read_parallel(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	struct point *point = thread ? point_of(thread->cookie) : NULL;
	if (!point)
		return 0;
	struct parallel_settings *settings = (void *)point->settings;
	struct frame *frame = current_frame(thread);
	if (!frame->row)
		return 0;

	save_arguments(regs, thread);
	frame->detail_id = nth(thread, settings->body);
	frame->detail_kind = DETAIL_PARALLEL;
	thread->key = (struct detail_key){thread->slot, frame->function, DETAIL_PARALLEL, frame->detail_id};
	if (!map_lookup(MAP(DETAILS), &thread->key) && detail_for(thread))
		alert(ALERT_PARALLEL, thread->slot, frame->detail_id);
	return 0;
}
