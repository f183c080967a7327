/* CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, read as the real driver reads them. */
#include "visible.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static int order_cards(Device **cards) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_bus = order && strcmp(order, "PCI_BUS_ID") == 0;
    int count = 0;
    for (Device *card = machine->devices; card < machine->devices + machine->gpu_count; card++) {
        if (card->lost) continue;
        int place = count++;
        for (; !by_bus && place > 0 && cards[place - 1]->speed < card->speed; place--)
            cards[place] = cards[place - 1];
        cards[place] = card;
    }
    return count;
}

/* Any prefix will do, if only one device has it. */
static Device *by_uuid(const char *entry) {
    size_t length = strcspn(entry, ", ");
    Device *found = NULL;
    for (int i = 0; i < machine->device_count; i++) {
        Device *device = &machine->devices[i];
        if (card_of(device)->lost || strncasecmp(device->uuid, entry, length) != 0) continue;
        if (found) return NULL;
        found = device;
    }
    return found;
}

static Device *by_entry(const char *entry, Device **cards, int card_count) {
    entry += strspn(entry, " ");
    if (strncmp(entry, "GPU-", 4) == 0 || strncmp(entry, "MIG-", 4) == 0) return by_uuid(entry);
    /* Whatever follows the digits is ignored, so "0x" is device 0. */
    char *end;
    long index = strtol(entry, &end, 10);
    return end != entry && index >= 0 && index < card_count ? cards[index] : NULL;
}

/* The first bad entry ends the list, but a repeated one spoils all of it. */
static int parse_list(const char *list, Device **visible) {
    Device *cards[MAX_DEVICES];
    int card_count = order_cards(cards), count = 0;
    for (Device *device; (device = by_entry(list, cards, card_count)); list++) {
        for (int i = 0; i < count; i++)
            if (visible[i] == device) return LISTED_TWICE;
        visible[count++] = device;
        if (!(list = strchr(list, ','))) break;
    }
    return count;
}

/* The slice that a device stands for: itself, its first, or NULL if it is an ordinary card. */
static Device *slice_for(Device *device) {
    if (device->parent != NONE) return device;
    for (int i = machine->gpu_count; i < machine->device_count; i++)
        if (card_of(&machine->devices[i]) == device) return &machine->devices[i];
    return NULL;
}

int find_visible(Device *visible[MAX_DEVICES]) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int count = list ? parse_list(list, visible) : order_cards(visible);
    /* A process that can see a MIG slice sees that one and nothing else. */
    for (int i = 0; i < count; i++) {
        Device *slice = slice_for(visible[i]);
        if (slice) {
            visible[0] = slice;
            return 1;
        }
    }
    return count;
}
