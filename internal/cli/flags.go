package cli

import (
	"errors"
	"fmt"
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

// Option is one word that a Choice flag takes, and what it stands for.
type Option[T comparable] struct {
	Name  string
	Value T
}

// Choice adds a flag that takes one of the options' names in any letter case,
// and completes them in the shell.
func Choice[T comparable](cmd *cobra.Command, target *T, name, usage string, options ...Option[T]) {
	flag := &choice[T]{target: target}
	for _, option := range options {
		flag.names, flag.values = append(flag.names, option.Name), append(flag.values, option.Value)
	}
	cmd.Flags().Var(flag, name, usage)
	// This fails only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(flag.names, cobra.ShellCompDirectiveNoFileComp))
}

type choice[T comparable] struct {
	target *T
	names  []string
	values []T
}

func (c *choice[T]) Type() string   { return strings.Join(c.names, "|") }
func (c *choice[T]) String() string { return c.names[slices.Index(c.values, *c.target)] }

func (c *choice[T]) Set(text string) error {
	i := slices.Index(c.names, strings.ToLower(strings.TrimSpace(text)))
	if i < 0 {
		return fmt.Errorf("choose one of %s", strings.Join(c.names, ", "))
	}
	*c.target = c.values[i]
	return nil
}
