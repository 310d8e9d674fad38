support_dep = declare_dependency(
  link_with: static_library('support', 'unit/support.c', dependencies: base_dep),
  dependencies: dependency('cmocka'),
)

foreach name : unit_tests
  program = executable('test_' + name, 'unit/test_@0@.c'.format(name),
    dependencies: [support_dep, test_deps])
  test(name, program, suite: 'unit', protocol: 'tap', timeout: 180,
    env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'})
endforeach

fuzzer_parts = {
  'backend': files('fuzz/rig.c', 'fuzz/peers.c'),
  'bridge': files('fuzz/rig.c', 'fuzz/bridge/answers.c', 'fuzz/bridge/books.c',
    'fuzz/bridge/clients.c', 'fuzz/bridge/manager.c', 'fuzz/bridge/servers.c'),
  'broker': files('fuzz/rig.c'),
  'front': files('fuzz/rig.c', 'fuzz/peers.c', 'fuzz/front_rig.c'),
  'hub': files('fuzz/rig.c'),
  'proxy': files('fuzz/rig.c'),
  'snapshot': files('fuzz/rig.c', 'fuzz/workers/launcher.c'),
  'upstream': files('fuzz/rig.c', 'fuzz/peers.c', 'fuzz/front_rig.c'),
  'workers': files('fuzz/rig.c', 'fuzz/peers.c', 'fuzz/workers/launcher.c',
    'fuzz/workers/store.c'),
}

# Without libFuzzer, a fuzzer is a test that replays its corpus and seeded mutations of it.
foreach name : fuzzers
  source = ['fuzz/fuzz_@0@.c'.format(name), fuzzer_parts.get(name, [])]
  if get_option('fuzz')
    executable('fuzz_' + name, source, dependencies: test_deps, link_args: '-fsanitize=fuzzer')
  else
    program = executable('fuzz_' + name, source, 'fuzz/replay.c', dependencies: test_deps)
    test('fuzz_' + name, program, suite: 'unit', protocol: 'tap', timeout: 180,
      args: meson.current_source_dir() / 'fuzz/corpus' / name)
  endif
endforeach

subdir('bench')

foreach name : static_fixtures
  executable(name, 'fixtures/@0@.c'.format(name), dependencies: [root_dep, dependency('threads')],
    install: true, install_dir: 'fixtures', kwargs: static_program)
endforeach
