/* Weak stand-ins, so that the manager links before all of its modules exist. Each refuses or does
 * nothing, and gives way to the real function. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC diagnostic ignored "-Wstrict-prototypes"

#include <stdlib.h>

#define ZERO(name)                    \
    __attribute__((weak)) long name() \
    {                                 \
        return 0;                     \
    }
#define ONE(name)                     \
    __attribute__((weak)) long name() \
    {                                 \
        return 1;                     \
    }
#define ABORT(name)                   \
    __attribute__((weak)) long name() \
    {                                 \
        abort();                      \
    }
#define MODULE(name) ZERO(name##_start) ZERO(name##_stop)

MODULE(agentarea)
MODULE(backup) MODULE(egress_reports) MODULE(openapi) MODULE(metrics) MODULE(postgres)
    MODULE(events) MODULE(audit) MODULE(policy) MODULE(image) MODULE(package) ZERO(events_status)
        ZERO(metrics_count) ZERO(metrics_observe) ZERO(metrics_set) ZERO(policy_forget)
            ZERO(policy_applies) ZERO(policy_filter) ONE(policy_admit) ZERO(image_release)
                ZERO(image_wait_cancel) ZERO(image_for_command) ZERO(image_forget_workspace)
                    ZERO(package_release) ZERO(package_wait_cancel) ZERO(package_recognises)
                        ZERO(image_validate_reference) ABORT(image_find) ABORT(image_pull)
                            ABORT(image_check) ABORT(image_digest) ABORT(image_size_bytes)
                                ABORT(image_layers) ABORT(image_configure) ZERO(image_launch_done)
                                    ZERO(image_explain_failure) ABORT(package_find)
                                        ABORT(package_prepare) ABORT(package_layer)
                                            ABORT(package_version) ABORT(package_command)
                                                ABORT(package_bin_dir) ABORT(proxy_attach)
                                                    ZERO(proxy_detach) ABORT(proxy_probe)
                                                        ABORT(proxy_serve)
                                                            ABORT(proxy_serve_metadata)
