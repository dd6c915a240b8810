// Usage: read_files DIRECTORY...
//
// Opens, reads and closes each regular file in the directories, with one thread for each CPU, and searches nothing.
// Its run time is the floor of `grep`.

#define _GNU_SOURCE
#include <dirent.h>
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

static char **directory_paths;
static int directory_count;
static atomic_int next_index;

static void read_directory(const char *path) {
    char buffer[64 << 10];
    DIR *directory = opendir(path);
    if (!directory) err(1, "cannot open %s", path);
    for (struct dirent *entry; (entry = readdir(directory));) {
        if (entry->d_type == DT_DIR) continue;
        int descriptor = openat(dirfd(directory), entry->d_name, O_RDONLY);
        ssize_t byte_count;
        do byte_count = read(descriptor, buffer, sizeof buffer);
        while (byte_count == sizeof buffer);
        if (byte_count < 0) err(1, "cannot read %s/%s", path, entry->d_name);
        close(descriptor);
    }
    closedir(directory);
}

static void *read_directories(void *unused) {
    for (int index; (index = next_index++) < directory_count;) read_directory(directory_paths[index]);
    return unused;
}

int main(int argc, char **argv) {
    directory_paths = argv + 1;
    directory_count = argc - 1;
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus)) err(1, "cannot count the CPUs");
    int thread_count = CPU_COUNT(&cpus);
    pthread_t threads[thread_count];
    for (int index = 1; index < thread_count; index++) {
        if (pthread_create(&threads[index], NULL, read_directories, NULL)) errx(1, "cannot start a thread");
    }
    read_directories(NULL);
    for (int index = 1; index < thread_count; index++) pthread_join(threads[index], NULL);
}
