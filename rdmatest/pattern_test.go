package rdmatest

import (
	"strings"
	"testing"
)

func TestSelecting(t *testing.T) {
	for _, c := range []struct{ names, user, want string }{
		{"", "", `^$`},
		{"TestA/rxe TestB/rxe TestC", "", `^(TestC)$|^(TestA|TestB)$/^(rxe)$`},
		{"TestA/1.5/rxe TestA/a+b/rxe", "A", `^(TestA)$/^(1\.5|a\+b)$/^(rxe)$`},
		{"TestA/rxe TestB/rxe", "A//x|B/rxe/(y|z)/[/|]", `^(TestB)$/^(rxe)$/(y|z)/[/|]|^(TestA)$/^(rxe)$/x`},
		{"TestA/two_words", `A/two words/\|`, `^(TestA)$/^(two_words)$/\|`},
	} {
		if got := selecting(strings.Fields(c.names), c.user); got != c.want {
			t.Errorf("%q under %q: got %s, want %s", c.names, c.user, got, c.want)
		}
	}
}

func TestMergerKeepsWhatTestsPrint(t *testing.T) {
	const printed = "PASS\nhalf a line, %sand the rest\nFAIL\nno end"
	var out strings.Builder
	m := newMerger(&out, "true")
	for _, b := range []byte(strings.Replace(printed, "%s", wantsDevice+"rxe TestA\n", 1)) {
		_, _ = m.Write([]byte{b})
	}
	if finished := m.endPass(); finished || out.String() != strings.Replace(printed, "%s", "", 1)+"\n" || len(m.wanted) != 1 {
		t.Errorf("finished %v, wanted %v, printed %q", finished, m.wanted, out.String())
	}
}
