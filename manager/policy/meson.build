manager_sources += files('admit.c', 'approval.c', 'pins.c', 'policy.c', 'rules.c')
unit_tests += 'tool_rules'
