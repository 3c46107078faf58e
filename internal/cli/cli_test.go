package cli

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
)

func TestSize(t *testing.T) {
	for text, want := range map[string]Size{
		"0": 0, "4096": 4096, "4k": 4096, "4K": 4096, " 4 KiB ": 4096, "4kB": 4000, "1.5m": 3 << 19, "1Gi": 1 << 30, "7 B": 7,
	} {
		var got, again Size
		if err := errors.Join(got.Set(text), again.Set(got.String())); err != nil || got != want || again != want {
			t.Errorf("%q = %d, then %d, %v; want %d", text, got, again, err, want)
		}
	}
	for _, text := range []string{"", "-1", "k", "4x", "1,5M", "9000000t"} {
		if err := new(Size).Set(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{"2": 2 * time.Second, "0.5": time.Second / 2, "3 MS": 3 * time.Millisecond} {
		var got Duration
		if err := got.Set(text); err != nil || time.Duration(got) != want {
			t.Errorf("%q = %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "-1", "soon", "inf"} {
		if err := new(Duration).Set(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestText(t *testing.T) {
	for text, want := range map[string]string{
		`naïve "名前" \`: `naïve "名前" \`, "a\x1b[2Jb\r\n": `a\x1b[2Jb\r\n`, "\xff\u202e\u009b": `\xff\u202e\u009b`,
	} {
		if got := Text(text); got != want {
			t.Errorf("Text(%q) = %s; want %s", text, got, want)
		}
	}
}

type lowerDay time.Weekday

func (d lowerDay) String() string { return strings.ToLower(time.Weekday(d).String()) }

func TestRunPrintsOneLine(t *testing.T) {
	for _, test := range []struct {
		args   string
		status int
		want   string
	}{
		{"--day FRIDAY", ExitFailure, "tool: first; second\n"},
		{"--day soon", ExitUsage, "choose one of sunday, friday (see tool --help)\n"},
		{"extra", ExitUsage, `unexpected argument "extra"`},
		{"", 0, ""},
	} {
		var day lowerDay
		var printed strings.Builder
		root := &cobra.Command{Use: "tool", Args: Args(0, 0), RunE: func(*cobra.Command, []string) error {
			if day == lowerDay(time.Friday) {
				return errors.Join(errors.New("first"), errors.New("second"))
			}
			return nil
		}}
		Choice(root, &day, "day", "", lowerDay(time.Sunday), lowerDay(time.Friday))
		root.SetArgs(strings.Fields(test.args))
		root.SetErr(&printed)
		status := Run(t.Context(), root)
		if got := printed.String(); status != test.status || !strings.Contains(got, test.want) || strings.Count(got, "\n") > 1 {
			t.Errorf("%q gave status %d and %q; want %d and %q", test.args, status, got, test.status, test.want)
		}
	}
}
