/* Finds the cores that this process may use, as ../cores.py does for the JIT. */
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* These are null unless the program has an OpenMP runtime. */
__attribute__((weak)) int omp_get_num_places(void);
__attribute__((weak)) int omp_get_place_num_procs(int);
__attribute__((weak)) void omp_get_place_proc_ids(int, int *);

/* Sets `cores` to this thread's affinity mask, or to all of OpenMP's places if it is bound to one.
 * Returns their count, or 0 if the mask cannot be read. */
static int opkiln_usable_cores(cpu_set_t *cores) {
  if (sched_getaffinity(0, sizeof *cores, cores)) return 0;
  cpu_set_t all = *cores, place;
  int is_bound = 0;
  for (int p = 0; omp_get_num_places && p < omp_get_num_places(); p++) {
    int count = omp_get_place_num_procs(p), members[count + 1];
    omp_get_place_proc_ids(p, members);
    CPU_ZERO(&place);
    for (int i = 0; i < count; i++) CPU_SET(members[i], &place);
    is_bound |= CPU_EQUAL(&place, cores);
    CPU_OR(&all, &all, &place);
  }
  if (is_bound) *cores = all;
  return CPU_COUNT(cores);
}

/* Reads up to two numbers from a file of a control group. */
static void opkiln_read_group(const char *mount, const char *controller, const char *group,
                              const char *name, long *first, long *second) {
  char path[4096], text[64];
  if (snprintf(path, sizeof path, "%s%s%s/%s", mount, controller, group, name) >= (int)sizeof path)
    return;
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fgets(text, sizeof text, file)) {
    char *rest;
    *first = strtol(text, &rest, 10); /* no quota reads "max" or -1 */
    if (second) *second = strtol(rest, NULL, 10);
  }
  fclose(file);
}

/* Returns the least CPU quota, in whole cores, of the control groups that hold this process. */
static int64_t opkiln_quota(const char *membership, const char *mount) {
  int64_t least = INT64_MAX;
  FILE *file = fopen(membership, "re");
  if (!file) return least;
  char line[4096];
  while (fgets(line, sizeof line, file)) {
    line[strcspn(line, "\n")] = 0;
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : 0;
    if (!group) continue;
    int is_version_2 = group == controllers + 1;
    *controllers = *group++ = ',';
    char *cpu = strstr(controllers, ",cpu,");
    if (!is_version_2 && (!cpu || cpu >= group)) continue;
    /* In a container the root is often the group itself, and the longer paths do not exist. */
    for (char *end = strchr(group, 0); end; end = strrchr(group, '/')) {
      long quota = 0, period = 0;
      *end = 0;
      if (is_version_2) {
        opkiln_read_group(mount, "", group, "cpu.max", &quota, &period);
      } else {
        opkiln_read_group(mount, "/cpu", group, "cpu.cfs_quota_us", &quota, NULL);
        opkiln_read_group(mount, "/cpu", group, "cpu.cfs_period_us", &period, NULL);
      }
      if (quota > 0 && period > 0 && (quota - 1) / period + 1 < least)
        least = (quota - 1) / period + 1;
    }
  }
  fclose(file);
  return least;
}
