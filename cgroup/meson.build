# libsystemd is loaded only when a scope is needed, so only its header is wanted here.
cgroup_lib = static_library('cgroup', files(
  'cgroup.c',
  'delegate.c',
  'files.c',
  'kernel_file.c',
  'scope.c',
  'tree.c',
  'usage.c',
), dependencies: [base_dep, dependency('libsystemd').partial_dependency(compile_args: true)])
cgroup_dep = declare_dependency(link_with: cgroup_lib, dependencies: base_dep)

test_deps += cgroup_dep
unit_tests += 'cgroup'
