version: "2"

run:
  timeout: 15m
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - copyloopvar
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - mirror
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      # Printing to a terminal has no one to report a failure to.
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    errorlint:
      # System calls return bare errnos, and hot paths compare them directly.
      comparison: false
      # %v is how an error is kept out of the chain on purpose.
      errorf: false
    gocritic:
      disabled-checks: [ifElseChain, singleCaseSwitch]
    govet:
      enable: [nilness, sortslice, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,*testing.B,testing.TB" }]
        - name: context-keys-type
        - name: error-return
        - name: exported
          arguments: [disableStutteringCheck]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: time-naming
        - name: unexported-return
        - name: unreachable-code
  exclusions:
    generated: strict
    rules:
      # A deferred Close of something only read, or in a test whose leak check
      # would notice, has nothing to add.
      - linters: [errcheck]
        source: ^\s*defer .*\.Close\(\)$
      # Only the public API must document each exported name.
      - linters: [revive]
        path: (^|/)internal/
        text: "^exported: exported"

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
