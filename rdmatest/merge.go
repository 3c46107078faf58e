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

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

// wantsDevice starts the line by which a pass names a kind of guest, and a test that asked for it.
const wantsDevice = "\x00rdmatest: real "

// frame starts each line that the testing package writes for go test -json.
const frame = "\x16"

var (
	resultLine  = regexp.MustCompile(`^\x16?( *)--- (PASS|FAIL|SKIP): (\S+)(?: \(([\d.]+)s\))?\n$`)
	runLine     = regexp.MustCompile(`^\x16?=== RUN   (\S+)\n$`)
	verdictLine = regexp.MustCompile(`^\x16?(PASS|FAIL)\n$`)
)

func isBenchmark(name string) bool { return strings.HasPrefix(name, "Benchmark") }

// partResult is what has run so far of a test that goes on in a later pass.
type partResult struct {
	failed   bool
	seconds  float64
	subtests string // their result lines, which -v prints below their parent's
}

// merger makes one test run of the output of its passes. A test that moves to
// a guest reads as a parallel test does: it pauses, continues, and has one
// result. It is not safe for concurrent use.
type merger struct {
	out     io.Writer
	verbose bool
	frame   string
	pass    guest.Device // empty on the host

	partial []byte
	verdict string // a verdict that may yet prove to be a test's own output
	trailer string // the coverage that follows it

	wanted map[guest.Device]map[string]bool // tests that asked for each guest; true once they have there
	moving map[guest.Device]map[string]bool // those and their parents, for the passes yet to come
	paused map[string][]*partResult
}

// newMerger takes the value of the flag test.v.
func newMerger(out io.Writer, verbosity string) *merger {
	m := &merger{
		out: out, verbose: verbosity != "false",
		wanted: map[guest.Device]map[string]bool{}, moving: map[guest.Device]map[string]bool{}, paused: map[string][]*partResult{},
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
	if before, wish, ok := strings.Cut(line, wantsDevice); ok {
		m.partial = append(m.partial, before...)
		kind, name, _ := strings.Cut(strings.TrimSuffix(wish, "\n"), " ")
		m.want(guest.Device(kind), name)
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
	} else if run := runLine.FindStringSubmatch(line); run != nil && m.inGuest() && len(m.paused[run[1]]) > 0 {
		m.print(m.frame + "=== CONT  " + run[1] + "\n")
	} else {
		m.print(line)
	}
}

func parentOf(name string) string { return name[:max(strings.LastIndexByte(name, '/'), 0)] }

func (m *merger) inGuest() bool { return m.pass != "" }

func (m *merger) want(kind guest.Device, name string) {
	if m.wanted[kind] == nil {
		m.wanted[kind], m.moving[kind] = map[string]bool{}, map[string]bool{}
	}
	m.wanted[kind][name] = m.inGuest()
	for ; name != "" && !m.inGuest(); name = parentOf(name) {
		m.moving[kind][name] = true
	}
}

// goesOn tells whether a later pass runs the test again.
func (m *merger) goesOn(name string) bool {
	return slices.ContainsFunc(guestKinds, func(kind guest.Device) bool { return m.moving[kind][name] })
}

func (m *merger) result(line, indent, outcome, name string, seconds float64) {
	if isBenchmark(name) {
		if !m.goesOn(name) || outcome != "SKIP" {
			m.print(line)
		}
		return
	}
	// With -count, a test's runs resume in the order in which they paused.
	part := &partResult{}
	if earlier := m.paused[name]; m.inGuest() && len(earlier) > 0 {
		part, m.paused[name] = earlier[0], earlier[1:]
	}
	part.failed, part.seconds = part.failed || outcome == "FAIL", part.seconds+seconds
	if m.goesOn(name) {
		m.paused[name] = append(m.paused[name], part)
		m.print(m.frame + "=== PAUSE " + name + "\n")
		return
	}
	if m.inGuest() {
		line = m.conclusion(part, indent, outcome, name)
	}
	for parent := parentOf(name); parent != "" && indent != "" && m.frame == ""; parent = parentOf(parent) {
		if parts := m.paused[parent]; m.goesOn(parent) && len(parts) > 0 {
			parts[len(parts)-1].subtests += line
			return
		}
	}
	m.print(line)
}

func (m *merger) conclusion(part *partResult, indent, outcome, name string) string {
	if part.failed {
		outcome = "FAIL"
	}
	return fmt.Sprintf("%s%s--- %s: %s (%.2fs)\n%s", m.frame, indent, outcome, name, part.seconds, part.subtests)
}

// endPass tells whether the pass ran to its verdict.
func (m *merger) endPass() bool {
	if len(m.partial) > 0 {
		_, _ = m.Write([]byte("\n"))
	}
	return m.verdict != ""
}

// beginGuest drops the verdict and coverage so far, which the guest's replace.
func (m *merger) beginGuest(kind guest.Device) {
	m.pass, m.verdict, m.trailer = kind, "", ""
	delete(m.moving, kind)
}

// unclaimed lists the tests that asked for the present guest and did not run there.
func (m *merger) unclaimed() []string {
	wanted := m.wanted[m.pass]
	return slices.DeleteFunc(slices.Sorted(maps.Keys(wanted)), func(name string) bool { return wanted[name] })
}

// abandon gives a result to each test that is still paused. One whose guest
// never started is skipped.
func (m *merger) abandon() {
	for _, name := range slices.Sorted(maps.Keys(m.paused)) {
		outcome := "FAIL"
		if m.goesOn(name) && !m.unfinished(name) {
			outcome = "SKIP"
		}
		for _, part := range m.paused[name] {
			m.print(m.conclusion(part, "", outcome, name))
		}
	}
	clear(m.paused)
}

// unfinished tells whether the last guest ended before its verdict, with a part of the test to run.
func (m *merger) unfinished(name string) bool {
	for wanted := range m.wanted[m.pass] {
		if m.verdict == "" && strings.HasPrefix(wanted+"/", name+"/") {
			return true
		}
	}
	return false
}

// finish prints the verdict of the whole run.
func (m *merger) finish(passed bool) {
	switch {
	case passed:
		m.print(m.verdict + m.trailer)
	case m.verdict != "" || m.inGuest():
		m.print(m.frame + "FAIL\n" + m.trailer)
	}
}
