/* What both stand-in libraries read from the environment. Nothing here touches a real GPU. */
#include <stdlib.h>
#include <string.h>

#define MAX_GPUS 16
#define UUID_TEXT 48

typedef struct {
    int count;
    char uuid[MAX_GPUS][UUID_TEXT];
} Gpus;

static Gpus split(const char *text) {
    Gpus gpus = {0};
    while (text && *text && gpus.count < MAX_GPUS) {
        size_t length = strcspn(text, ",");
        memcpy(gpus.uuid[gpus.count++], text, length < UUID_TEXT ? length : UUID_TEXT - 1);
        text += length + (text[length] == ',');
    }
    return gpus;
}

static int fault(const char *name) {
    const char *faults = getenv("SIMULATED_FAULTS");
    return faults && strstr(faults, name);
}
