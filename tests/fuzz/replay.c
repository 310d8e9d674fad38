/* Runs a fuzzer without libFuzzer: on each file of its corpus, and on seeded mutations of each. */
#include "tests/fuzz/fuzz.h"

#include "base/file.h"
#include "base/str.h"

#define MUTATIONS 100

/* From an allocation of the exact size, so that ASan sees a read past the end. */
static void run(const char *data, size_t size)
{
    AUTO_FREE uint8_t *copy = malloc(size ? size : 1);

    REQUIRE(copy);
    memcpy(copy, data, size);
    LLVMFuzzerTestOneInput(copy, size);
}

static void run_mutations(char *data, size_t size)
{
    unsigned seed = (unsigned)size;

    for (int i = 0; size > 0 && i < MUTATIONS; i++) {
        size_t at = (size_t)rand_r(&seed) % size;
        char original = data[at];

        data[at] = i % 2 ? (char)rand_r(&seed) : data[(size_t)rand_r(&seed) % size];
        run(data, i % 4 ? size : at + 1);
        data[at] = original;
    }
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2);
    AUTO_CLOSEDIR DIR *corpus = opendir(argv[1]);
    REQUIRE(corpus);

    size_t files = 0;
    for (const struct dirent *entry; (entry = dir_next(corpus)); files++) {
        AUTO_FREE char *data = NULL;
        struct error err;

        fprintf(stderr, "%s\n", entry->d_name);
        ssize_t size = file_read(dirfd(corpus), entry->d_name, 16 * MIB, &data, &err);
        REQUIRE(size >= 0);
        run(data, (size_t)size);
        run_mutations(data, (size_t)size);
    }
    printf("1..1\n%s 1 - %zu files of the corpus\n", files ? "ok" : "not ok", files);
    return 0;
}
