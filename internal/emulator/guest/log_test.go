package guest

import (
	"strings"
	"testing"
)

func TestOnlyOneFunctionsWarningsAreExcused(t *testing.T) {
	const known, other = "WARNING: CPU: 0 PID: 9 at a.c:1 known+0x1/0x2\n", "WARNING: CPU: 0 PID: 9 at a.c:2 unknown+0x1/0x2\n"
	const warned, oopsed = "taint flags: 0x200\n", "taint flags: 0x280\n"
	for log, want := range map[string]bool{known + warned: true, known + other + warned: false, known + oopsed: false, warned: false} {
		if onlyWarnsIn("known", log) != want || onlyWarnsIn("", log) {
			t.Errorf("want %t for:\n%s", want, log)
		}
	}
}

func TestAFaultIsShownHoweverMuchFollowsIt(t *testing.T) {
	noise := strings.Repeat("noise\n", 500)
	for log, want := range map[string]string{noise + "WARNING: here\n" + noise: "WARNING: here", noise + "the end\n": "the end"} {
		if got := excerpt([]byte(log)); !strings.Contains(got, want) || strings.Count(got, "\n") != 120 {
			t.Errorf("want 120 lines with %q:\n%s", want, got)
		}
	}
}
