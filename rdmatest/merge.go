package rdmatest

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// wantsDevice starts the line by which a pass names a test that called Real.
const wantsDevice = "\x00rdmatest: real "

// frame starts each line that the testing package writes for go test -json.
const frame = "\x16"

var (
	resultLine  = regexp.MustCompile(`^\x16?( *)--- (PASS|FAIL|SKIP): (\S+)(?: \(([\d.]+)s\))?\n$`)
	runLine     = regexp.MustCompile(`^\x16?=== RUN   (\S+)\n$`)
	verdictLine = regexp.MustCompile(`^\x16?(PASS|FAIL)\n$`)
)

func isBenchmark(name string) bool { return strings.HasPrefix(name, "Benchmark") }

// hostResult is the host's part of a test that goes on in the guest.
type hostResult struct {
	failed   bool
	seconds  float64
	subtests string // their result lines, which -v prints below their parent's
}

// merger makes one test run of the output of two passes. A test that moves to
// the guest reads as a parallel test does: it pauses, continues, and has one
// result. It is not safe for concurrent use.
type merger struct {
	out     io.Writer
	verbose bool
	frame   string
	inGuest bool

	partial []byte
	verdict string // a verdict that may yet prove to be a test's own output
	trailer string // the coverage that follows it

	wanted map[string]bool // tests that called Real; true once they have in the guest
	moving map[string]bool // those and their parents
	paused map[string][]*hostResult
}

// newMerger takes the value of the flag test.v.
func newMerger(out io.Writer, verbosity string) *merger {
	m := &merger{
		out: out, verbose: verbosity != "false",
		wanted: map[string]bool{}, moving: map[string]bool{}, paused: map[string][]*hostResult{},
	}
	if verbosity == "test2json" {
		m.frame = frame
	}
	return m
}

func (m *merger) print(text string) { _, _ = io.WriteString(m.out, text) }

func (m *merger) Write(data []byte) (int, error) {
	for line := range bytes.Lines(data) {
		m.partial = append(m.partial, line...)
		if line[len(line)-1] == '\n' {
			text := string(m.partial)
			m.partial = m.partial[:0]
			m.line(text)
		}
	}
	return len(data), nil
}

func (m *merger) line(line string) {
	if before, name, ok := strings.Cut(line, wantsDevice); ok {
		m.partial = append(m.partial, before...)
		m.want(strings.TrimSuffix(name, "\n"))
		return
	}
	if m.verdict != "" && strings.HasPrefix(line, "coverage: ") {
		m.trailer += line
		return
	}
	m.print(m.verdict + m.trailer)
	m.verdict, m.trailer = "", ""
	if verdictLine.MatchString(line) {
		m.verdict = line
	} else if result := resultLine.FindStringSubmatch(line); result != nil && m.verbose {
		seconds, _ := strconv.ParseFloat(result[4], 64)
		m.result(line, result[1], result[2], result[3], seconds)
	} else if run := runLine.FindStringSubmatch(line); run != nil && m.inGuest && len(m.paused[run[1]]) > 0 {
		m.print(m.frame + "=== CONT  " + run[1] + "\n")
	} else {
		m.print(line)
	}
}

func parentOf(name string) string { return name[:max(strings.LastIndexByte(name, '/'), 0)] }

func (m *merger) want(name string) {
	m.wanted[name] = m.inGuest
	for ; name != "" && !m.inGuest; name = parentOf(name) {
		m.moving[name] = true
	}
}

func (m *merger) result(line, indent, outcome, name string, seconds float64) {
	switch earlier := m.paused[name]; {
	case m.inGuest && len(earlier) > 0:
		m.paused[name] = earlier[1:]
		m.conclude(earlier[0], indent, outcome, name, seconds)
	case m.inGuest:
		m.print(line)
	case isBenchmark(name):
		if !m.moving[name] || outcome != "SKIP" {
			m.print(line)
		}
	case m.moving[name]:
		m.paused[name] = append(earlier, &hostResult{failed: outcome == "FAIL", seconds: seconds})
		m.print(m.frame + "=== PAUSE " + name + "\n")
	default:
		for parent := parentOf(name); parent != "" && indent != "" && m.frame == ""; parent = parentOf(parent) {
			if results := m.paused[parent]; len(results) > 0 {
				results[len(results)-1].subtests += line
				return
			}
		}
		m.print(line)
	}
}

func (m *merger) conclude(host *hostResult, indent, outcome, name string, seconds float64) {
	if host.failed {
		outcome = "FAIL"
	}
	m.print(fmt.Sprintf("%s%s--- %s: %s (%.2fs)\n%s", m.frame, indent, outcome, name, host.seconds+seconds, host.subtests))
}

// endPass tells whether the pass ran to its verdict.
func (m *merger) endPass() bool {
	if len(m.partial) > 0 {
		_, _ = m.Write([]byte("\n"))
	}
	return m.verdict != ""
}

// beginGuest drops the host's verdict and coverage, which the guest's replace.
func (m *merger) beginGuest() { m.inGuest, m.verdict, m.trailer = true, "", "" }

// unclaimed lists the tests that asked for the guest and did not run there.
func (m *merger) unclaimed() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.wanted)), func(name string) bool { return m.wanted[name] })
}

// abandon gives a result to each test that is still paused.
func (m *merger) abandon(outcome string) {
	for _, name := range slices.Sorted(maps.Keys(m.paused)) {
		for _, host := range m.paused[name] {
			m.conclude(host, "", outcome, name, 0)
		}
	}
	clear(m.paused)
}

// finish prints the verdict of the whole run.
func (m *merger) finish(passed bool) {
	switch {
	case passed:
		m.print(m.verdict + m.trailer)
	case m.verdict != "" || m.inGuest:
		m.print(m.frame + "FAIL\n" + m.trailer)
	}
}
