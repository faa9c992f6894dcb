/* An independent count of driver calls, through CUPTI. The driver loads it when CUDA_INJECTION64_PATH names it.
 * Each outermost call is a line of the file cupti.PID: the function, and for a launch the kernel's mangled name. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <cupti_callbacks.h>

static FILE *calls;
static __thread int depth;

static void CUPTIAPI on_call(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data)
{
	const CUpti_CallbackData *call = data;

	if (call->callbackSite == CUPTI_API_EXIT)
		depth--;
	else if (!depth++)
		fprintf(calls, "%s %s\n", call->functionName,
			strstr(call->functionName, "LaunchKernel") && call->symbolName ? call->symbolName : "-");
}

int InitializeInjection(void)
{
	CUpti_SubscriberHandle subscriber;
	char path[32];

	sprintf(path, "cupti.%d", getpid());
	if (!(calls = fopen(path, "w")))
		return 0;
	setlinebuf(calls);
	return cuptiSubscribe(&subscriber, on_call, NULL) == CUPTI_SUCCESS &&
	       cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API) == CUPTI_SUCCESS;
}
