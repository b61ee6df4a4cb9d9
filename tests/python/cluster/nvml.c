/* Stands in for NVIDIA's management library, with one made-up GPU. A fault is a file of its name
 * in the folder NVML_FAULTS. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long Wide;
enum { OK = 0, TIMEOUT = 10, LOST = 15, THERMAL = 0x40, POWER_CAP = 0x4, XID_EVENT = 8 };

static int has(const char *fault) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_FAULTS"), fault);
    return access(path, F_OK) == 0;
}

/* As the real one, it keeps a file open. */
static FILE *device;
int nvmlInit_v2(void) { return device = fopen("/dev/full", "re"), OK; }
int nvmlShutdown(void) { return fclose(device), OK; }
int nvmlSystemGetDriverVersion(char *to, unsigned room) { return strcpy(to, "580.1"), OK; }
int nvmlDeviceGetCount_v2(unsigned *to) { return *to = 1, OK; }
int nvmlDeviceGetName(void *gpu, char *to, unsigned room) { return strcpy(to, "Made \"up\""), OK; }
int nvmlDeviceGetUUID(void *gpu, char *to, unsigned room) { return strcpy(to, "GPU-1"), OK; }
int nvmlDeviceGetUtilizationRates(void *gpu, unsigned *to) { return to[0] = 97, OK; }
int nvmlDeviceGetTemperature(void *gpu, int sensor, unsigned *to) { return *to = 71, OK; }
int nvmlDeviceGetPowerUsage(void *gpu, unsigned *to) { return *to = 640000, OK; }
int nvmlDeviceGetEnforcedPowerLimit(void *gpu, unsigned *to) { return *to = 700000, OK; }
int nvmlEventSetCreate(void **set) { return *set = set, OK; }
int nvmlEventSetFree(void *set) { return OK; }
int nvmlDeviceRegisterEvents(void *gpu, Wide kinds, void *set) { return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) {
    while (has("hung")) usleep(10000);
    return *gpu = gpu, has("lost") ? LOST : OK;
}

/* After the version come total, reserved, free and used. */
int nvmlDeviceGetMemoryInfo_v2(void *gpu, Wide *to) {
    return to[1] = 80000000000, to[4] = 61000000000, OK;
}

int nvmlDeviceGetTotalEccErrors(void *gpu, int uncorrected, int counter, Wide *to) {
    return *to = uncorrected ? has("ecc") : 5, OK;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void *gpu, Wide *to) {
    return *to = has("hot") ? THERMAL : POWER_CAP, OK;
}

/* After the device come the event's kind and its data. */
int nvmlEventSetWait_v2(void *set, Wide *event, unsigned limit) {
    static int told;
    if (!has("lost") || told++) return TIMEOUT;
    return event[1] = XID_EVENT, event[2] = 79, OK;
}
