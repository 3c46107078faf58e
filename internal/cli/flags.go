package cli

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
)

// Duration is a flag's span of time. A bare number is seconds.
type Duration time.Duration

// Set implements pflag.Value.
func (d *Duration) Set(text string) error {
	text = strings.ToLower(strings.ReplaceAll(text, " ", ""))
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	span, err := time.ParseDuration(text)
	if err != nil || span < 0 {
		return errors.New("write a time such as 500ms, 10s or 2m")
	}
	*d = Duration(span)
	return nil
}

// Type implements pflag.Value.
func (*Duration) Type() string { return "time" }

// String implements pflag.Value.
func (d Duration) String() string {
	if d == 0 {
		return "0"
	}
	return time.Duration(d).String()
}

// Choice adds a flag that takes the name of one of values, in any letter case,
// and completes the names in the shell.
func Choice[T fmt.Stringer](cmd *cobra.Command, target *T, name, usage string, values ...T) {
	flag := &choice[T]{target: target, values: values}
	for _, value := range values {
		flag.names = append(flag.names, value.String())
	}
	cmd.Flags().Var(flag, name, usage+": "+strings.Join(flag.names, ", "))
	// This fails only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(flag.names, cobra.ShellCompDirectiveNoFileComp))
}

type choice[T fmt.Stringer] struct {
	target *T
	names  []string
	values []T
}

func (*choice[T]) Type() string     { return "word" }
func (c *choice[T]) String() string { return (*c.target).String() }

func (c *choice[T]) Set(text string) error {
	i := slices.Index(c.names, strings.ToLower(strings.TrimSpace(text)))
	if i < 0 {
		return fmt.Errorf("choose one of %s", strings.Join(c.names, ", "))
	}
	*c.target = c.values[i]
	return nil
}

// Count is a flag's number of things. k is a thousand, and M a million.
type Count int64

// Set implements pflag.Value.
func (c *Count) Set(text string) error {
	digits, factor := strings.ToLower(strings.TrimSpace(text)), 1.0
	if rest, ok := strings.CutSuffix(digits, "k"); ok {
		digits, factor = rest, 1e3
	} else if rest, ok := strings.CutSuffix(digits, "m"); ok {
		digits, factor = rest, 1e6
	}
	number, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
	whole := math.Round(number * factor)
	if err != nil || !(math.Abs(whole) < 1e18) || math.Abs(whole-number*factor) > 1e-6 {
		return errors.New("write a whole number such as 500, 10k or 1.5M")
	}
	*c = Count(whole)
	return nil
}

// Type implements pflag.Value.
func (*Count) Type() string { return "count" }

// String implements pflag.Value.
func (c Count) String() string { return strconv.FormatInt(int64(c), 10) }
