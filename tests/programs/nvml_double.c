/* A test double for libnvidia-ml.so.1, which answers as the comments of nvml.h say. It reads no GPU.
 *
 * Every call reads STATE afresh. Each line there is a GPU's index, a key and up to three values, and the last line with
 * a key wins. The index -1 is the whole system. tests/nvml.py lists the keys. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include <nvml.h>

#define FOLDER "/proc/driver/nvidia/"
#define STATE FOLDER "state"

enum { SYSTEM = -1, WHOLE = -1, GPUS = 16, MOST = 64, MIG_DEVICES = 7, FIRST_INSTANCE = 5 };

struct line {
	char word[64];
	long long values[3];
};

struct handle {
	int gpu, mig;
};

static struct handle handles[GPUS][1 + MIG_DEVICES];
static int initialised, registered[GPUS], delivered[GPUS];

static int lines(int gpu, const char *key, struct line *found)
{
	FILE *file = fopen(STATE, "re");
	char text[200], name[64];
	int count = 0, index;
	while (file && count < MOST && fgets(text, sizeof text, file)) {
		struct line line = {"", {0, 0, 0}};
		if (sscanf(text, "%d %63s %63s %lld %lld", &index, name, line.word, &line.values[1], &line.values[2]) < 3)
			continue;
		line.values[0] = atoll(line.word);
		if (index == gpu && !strcmp(name, key))
			found[count++] = line;
	}
	if (file)
		fclose(file);
	return count;
}

static long long value(int gpu, const char *key, long long otherwise)
{
	struct line found[MOST];
	int count = lines(gpu, key, found);
	return count ? found[count - 1].values[0] : otherwise;
}

/* The number after a function's name, or after "*". */
static long long order(int gpu, const char *key, const char *function)
{
	struct line found[MOST];
	for (int at = lines(gpu, key, found) - 1; at >= 0; at--)
		if (!strcmp(found[at].word, function) || !strcmp(found[at].word, "*"))
			return found[at].values[1];
	return 0;
}

static void log_call(int gpu, const char *function)
{
	int log = open(FOLDER "calls", O_WRONLY | O_APPEND | O_CLOEXEC);
	dprintf(log, "%d %s %d\n", gpu, function, getpid());
	close(log);
}

static nvmlReturn_t enter(int gpu, const char *function)
{
	log_call(gpu, function);
	while (order(gpu, "hang", function))
		usleep(50000);
	return order(gpu, "fail", function);
}

#define ENTER(gpu) do { nvmlReturn_t error = initialised ? enter(gpu, __func__) : NVML_ERROR_UNINITIALIZED; if (error) return error; } while (0)
#define GPU (((struct handle *)device)->gpu)
#define MIG (((struct handle *)device)->mig)
#define NOT_UNDER_MIG() do { if (value(GPU, "mig", 0)) return NVML_ERROR_NOT_SUPPORTED; } while (0)
#define NOT_FOR_A_MIG_DEVICE() do { if (MIG != WHOLE) return NVML_ERROR_INVALID_ARGUMENT; } while (0)
#define FIGURE(out, key, otherwise) ENTER(GPU); NOT_FOR_A_MIG_DEVICE(); *(out) = value(GPU, key, otherwise); return NVML_SUCCESS

static nvmlDevice_t handle_of(int gpu, int mig)
{
	handles[gpu][1 + mig] = (struct handle){gpu, mig};
	return (nvmlDevice_t)&handles[gpu][1 + mig];
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags)
{
	nvmlReturn_t error = enter(SYSTEM, __func__);
	if (value(SYSTEM, "crash", 0))
		abort();
	if (value(SYSTEM, "needs_device", 0) && access("/dev/nvidiactl", W_OK))
		error = NVML_ERROR_DRIVER_NOT_LOADED;
	initialised = !error;
	return error;
}

const char *nvmlErrorString(nvmlReturn_t error) { return "Unknown Error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length)
{
	ENTER(SYSTEM);
	snprintf(version, length, "595.double");
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
	ENTER(SYSTEM);
	*count = value(SYSTEM, "gpus", 0);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
	ENTER(index);
	*device = handle_of(index, WHOLE);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
	ENTER(GPU);
	snprintf(uuid, length, MIG == WHOLE ? "GPU-%d" : "MIG-%d-%d", GPU, MIG);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length)
{
	ENTER(GPU);
	snprintf(name, length, MIG == WHOLE ? "Double 80GB" : "Double 80GB MIG 1g.10gb");
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
	ENTER(GPU);
	*memory = (nvmlMemory_t){.total = (MIG == WHOLE ? 80ull : 10ull) << 30};
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates)
{
	ENTER(GPU);
	NOT_UNDER_MIG();
	*rates = (nvmlUtilization_t){.gpu = value(GPU, "use", 0)};
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *power) { FIGURE(power, "milliwatts", 500000); }
nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *limit) { FIGURE(limit, "limit", 700000); }
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz) { FIGURE(mhz, type == NVML_CLOCK_SM ? "mhz" : "", 1980); }
nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz) { FIGURE(mhz, "max_mhz", 1980); }
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *bits) { FIGURE(bits, "reasons", 0); }
#ifndef BEFORE_535
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *bits) { FIGURE(bits, "reasons", 0); }
#endif

/* The lines are PID, MiB (or -1 for unknown) and MIG device. */
static nvmlReturn_t list_processes(nvmlDevice_t device, const char *key, unsigned *count, nvmlProcessInfo_t *infos)
{
	struct line found[MOST];
	unsigned room = *count, is_mig = value(GPU, "mig", 0);
	if (is_mig && MIG == WHOLE)
		return NVML_ERROR_NO_PERMISSION;
	*count = 0;
	for (int at = 0, all = lines(GPU, key, found); at < all; at++) {
		long long *values = found[at].values;
		if ((!is_mig || values[2] == MIG) && ++*count <= room)
			infos[*count - 1] = (nvmlProcessInfo_t){values[0], values[1] < 0 ? NVML_VALUE_NOT_AVAILABLE : values[1] << 20,
								is_mig ? FIRST_INSTANCE + MIG : ~0u, is_mig ? 0 : ~0u};
	}
	return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
	ENTER(GPU);
	return list_processes(device, "context", count, infos);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
	ENTER(GPU);
	return list_processes(device, "mps", count, infos);
}

/* The lines are PID and percent. */
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
					     unsigned *count, unsigned long long since_us)
{
	struct line found[MOST];
	struct timeval now;
	unsigned room = samples ? *count : 0;
	ENTER(GPU);
	NOT_UNDER_MIG();
	gettimeofday(&now, NULL);
	/* The driver samples once a second, so every other reading finds nothing new. */
	if (!(*count = lines(GPU, "sample", found)) || now.tv_sec * 1000000ull <= since_us)
		return NVML_ERROR_NOT_FOUND;
	if (*count > room)
		return NVML_ERROR_INSUFFICIENT_SIZE;
	for (unsigned at = 0; at < *count; at++)
		samples[at] = (nvmlProcessUtilizationSample_t){found[at].values[0], now.tv_sec * 1000000ull, found[at].values[1]};
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending)
{
	ENTER(GPU);
	*current = *pending = value(GPU, "mig", 0) ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count)
{
	ENTER(GPU);
	*count = MIG_DEVICES;
	return NVML_SUCCESS;
}

/* The value of "mig" has a bit for each device that exists. */
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *mig)
{
	ENTER(GPU);
	if (!(value(GPU, "mig", 0) >> index & 1))
		return NVML_ERROR_NOT_FOUND;
	*mig = handle_of(GPU, index);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id)
{
	ENTER(GPU);
	*id = FIRST_INSTANCE + MIG;
	return MIG == WHOLE ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
	ENTER(SYSTEM);
	*set = (nvmlEventSet_t)registered;
	return NVML_SUCCESS;
}

/* Errors from before this call are not recorded. */
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set)
{
	struct line found[MOST];
	ENTER(GPU);
	NOT_FOR_A_MIG_DEVICE();
	delivered[GPU] = lines(GPU, "xid", found);
	registered[GPU] = !!(types & nvmlEventTypeXidCriticalError);
	return NVML_SUCCESS;
}

/* The lines are the code and the MIG device, or -1. */
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout_ms)
{
	struct line found[MOST];
	ENTER(SYSTEM);
	for (unsigned waited_ms = 0; waited_ms <= timeout_ms; waited_ms += 50, usleep(50000))
		for (int gpu = 0; gpu < GPUS; gpu++)
			if (registered[gpu] && lines(gpu, "xid", found) > delivered[gpu]) {
				long long *values = found[delivered[gpu]++].values;
				*event = (nvmlEventData_t){handle_of(gpu, WHOLE), nvmlEventTypeXidCriticalError, values[0],
							   values[1] == WHOLE ? ~0u : FIRST_INSTANCE + values[1], ~0u};
				return NVML_SUCCESS;
			}
	return NVML_ERROR_TIMEOUT;
}
