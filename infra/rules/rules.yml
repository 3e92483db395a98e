# The workers reload this file when it changes; docs/watch/rules.md lists the default rules and every kind.
# To switch a default off, write `defaults: {except: [Spike]}`. To add a rule, list it under `rules`.
defaults: true
rules: []
