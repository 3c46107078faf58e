// Package cli holds what the commands share: flag types, the version, and the
// way they start, stop and report an error.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// Exit statuses other than success.
const (
	ExitFailure = 1
	ExitUsage   = 2
)

// NothingDone is the annotation of a command that must not succeed when --help or
// --version keeps it from acting on its arguments. Its value begins the error.
const NothingDone = "nothing done"

type usageError struct{ error }

// Usagef describes a mistake on the command line.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// Main runs root and exits. The first Ctrl-C, SIGTERM or hang-up ends the
// command's context, and a second Ctrl-C or SIGTERM ends the process.
func Main(root *cobra.Command) { os.Exit(Run(untilSignal(), root)) }

func untilSignal() context.Context {
	ctx := context.Background()
	// A terminal that closes can send two of these. Under nohup they stay ignored.
	if !signal.Ignored(syscall.SIGHUP) {
		ctx, _ = signal.NotifyContext(ctx, syscall.SIGHUP) // it lasts as long as the process
	}
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx
}

// Run runs root, prints any error as one line, and returns the exit status.
func Run(ctx context.Context, root *cobra.Command) int {
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return usageError{plainFlagError(err)} })
	cmd, err := root.ExecuteContextC(ctx)
	for _, flag := range []string{"help", "version"} {
		if text := cmd.Annotations[NothingDone]; err == nil && text != "" && cmd.Flags().NArg() > 0 && isSet(cmd, flag) {
			err = Usagef("%s, since --%s was given", text, flag)
		}
	}
	switch {
	case err == nil:
		return 0
	case errors.As(err, new(usageError)):
		root.PrintErrf("%s: %s (see %s --help)\n", root.Name(), Line(err), cmd.CommandPath())
		return ExitUsage
	}
	root.PrintErrf("%s: %s\n", root.Name(), Line(err))
	return ExitFailure
}

// plainFlagError keeps the name of Go's parser out of the message.
func plainFlagError(err error) error {
	bad, ok := errors.AsType[*strconv.NumError](err)
	if !ok {
		return err
	}
	cure := "write a whole number"
	switch {
	case errors.Is(bad, strconv.ErrRange) || bad.Func == "ParseUint" && strings.HasPrefix(bad.Num, "-"):
		cure = "the number is out of range"
	case bad.Func == "ParseFloat":
		cure = "write a number"
	case bad.Func == "ParseBool":
		cure = "write true or false"
	}
	return errors.New(strings.Replace(err.Error(), bad.Error(), cure, 1))
}

func isSet(cmd *cobra.Command, flag string) bool {
	set, _ := cmd.Flags().GetBool(flag) // a flag that the command lacks is not set
	return set
}

// Args accepts from least to most arguments, and otherwise shows the usage line.
func Args(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < least:
			return Usagef("too few arguments: write %s", cmd.UseLine())
		case len(args) > most:
			return Usagef("unexpected argument %q: write %s", args[most], cmd.UseLine())
		}
		return nil
	}
}

// version is set by the linker in a release build.
var version string

// Version describes this build: the module's version, the compiler and the platform.
func Version() string {
	name := version
	if info, ok := debug.ReadBuildInfo(); ok && name == "" {
		name = info.Main.Version
	}
	return fmt.Sprintf("%s %s %s/%s", name, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

// Refuse complains of the first of the named flags that was given.
func Refuse(cmd *cobra.Command, why string, names ...string) error {
	for _, name := range names {
		if cmd.Flags().Changed(name) {
			return Usagef("--%s %s", name, why)
		}
	}
	return nil
}

// IgnoreBrokenPipes makes a closed standard output an error, and not the end of the process.
func IgnoreBrokenPipes() { signal.Ignore(syscall.SIGPIPE) }
