/* Processor quotas, read from a folder laid out like a cgroup mount. */
#include "helpers.h"

#include <ftw.h>
#include <sys/stat.h>

#include "runtime/system.h"

static void put(const temporary *root, const char *name, const char *content) {
    char path[2 * sizeof root->path];
    snprintf(path, sizeof path, "%s/%s", root->path, name);
    for (char *slash = path + strlen(root->path); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    REQUIRE(file);
    fputs(content, file);
    fclose(file);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(const temporary *root) {
    assert_int_equal(nftw(root->path, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

static void the_tightest_ancestor_counts(void **state) {
    (void)state;
    temporary root = temporary_folder();
    assert_int_equal(tw_cgroup_quota(root.path, "/"), 0);
    put(&root, "cpu.max", "800000 100000\n");
    put(&root, "pod/cpu.max", "250000 100000\n");
    put(&root, "pod/loose/cpu.max", "max 100000\n");
    put(&root, "pod/tight/cpu.max", "1000 100000\n");
    assert_int_equal(tw_cgroup_quota(root.path, "/"), 8);
    assert_int_equal(tw_cgroup_quota(root.path, "/pod"), 3);
    assert_int_equal(tw_cgroup_quota(root.path, "/pod/loose"), 3);
    assert_int_equal(tw_cgroup_quota(root.path, "/pod/tight"), 1);
    /* A container may see its host's path, and only its own group mounted. */
    assert_int_equal(tw_cgroup_quota(root.path, "/not/mounted"), 8);
    remove_folder(&root);
}

static void version_one_has_two_files(void **state) {
    (void)state;
    temporary root = temporary_folder();
    put(&root, "cpu.cfs_quota_us", "-1\n");
    put(&root, "cpu.cfs_period_us", "100000\n");
    put(&root, "job/cpu.cfs_quota_us", "100000\n");
    assert_int_equal(tw_cgroup_quota(root.path, "/job"), 0);
    put(&root, "job/cpu.cfs_period_us", "50000\n");
    assert_int_equal(tw_cgroup_quota(root.path, "/job"), 2);
    remove_folder(&root);
}

static void nonsense_is_no_quota(void **state) {
    (void)state;
    static const char *const CONTENTS[] = {"", "words", "100000", "100000 0", "-5 100000"};
    temporary root = temporary_folder();
    for (int i = 0; i < TW_COUNT_OF(CONTENTS); i++) {
        put(&root, "cpu.max", CONTENTS[i]);
        assert_int_equal(tw_cgroup_quota(root.path, "/"), 0);
    }
    remove_folder(&root);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tightest_ancestor_counts),
        cmocka_unit_test(version_one_has_two_files),
        cmocka_unit_test(nonsense_is_no_quota),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
