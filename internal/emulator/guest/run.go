package guest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
)

// Shared is where the guest sees Job.Shared.
const Shared = protocol.Shared

// Job runs the present executable again, as root in the guest and in the
// present folder. It should call Setup there.
type Job struct {
	Args           []string // without the program's name
	Env            []string // added to the host's
	Shared         string   // a folder of the host that the guest may write to
	Stdout, Stderr io.Writer
	Signals        <-chan os.Signal // passed on to the job
	Excused        string           // a kernel function whose warnings are no error
}

// Inside tells whether this process runs in a guest.
func Inside() bool {
	_, err := os.Stat(protocol.Run)
	return err == nil
}

// Run returns the job's exit status. An oops or a warning of the guest's
// kernel is an error, whatever the status, and so is a fault that the software
// card finds in our provider.
func (m *Machine) Run(ctx context.Context, job Job) (int, error) {
	order, err := m.order(job)
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	p, err := m.start(ctx, job.Shared)
	if err != nil {
		return 0, err
	}
	go func() {
		order.Now = time.Now()
		for err := p.send(order); err == nil; {
			select {
			case s := <-job.Signals:
				number, _ := s.(syscall.Signal)
				err = p.send(protocol.Notice{Signal: int(number)})
			case <-ctx.Done():
				return
			}
		}
	}()
	status, err := p.attend(ctx, job)
	return status, errors.Join(err, p.stop())
}

// attend handles the guest's messages until its job has ended.
func (p *process) attend(ctx context.Context, job Job) (int, error) {
	streams := map[protocol.Kind]io.Writer{protocol.Stdout: job.Stdout, protocol.Stderr: job.Stderr}
	var fault error
	for {
		var message protocol.Message
		if err := p.in.Decode(&message); err != nil {
			return 0, p.died(ctx, "before its job ended")
		}
		switch stream := streams[message.Kind]; {
		case stream != nil:
			if _, err := stream.Write(message.Data); err != nil {
				return 0, err
			}
		case message.Kind == protocol.Request:
			// A guest that has ended needs no answer.
			go func() {
				_ = p.send(protocol.Notice{Request: message.Request, Answer: p.answer(ctx, message.Data, job.Shared)})
			}()
		case message.Kind == protocol.Fault && !onlyWarnsIn(job.Excused, string(message.Data)):
			fault = fmt.Errorf("the guest's kernel reported a fault:\n%s", excerpt(message.Data))
		case message.Kind == protocol.Exit:
			return message.Status, fault
		}
	}
}

// ownFolders are those that init mounts over.
var ownFolders = regexp.MustCompile(`^/(run|dev)/`)

// onlyWarnsIn tells whether all that is wrong in a kernel's log is warnings of one function.
func onlyWarnsIn(function, log string) bool {
	const onlyWarnings = "taint flags: 0x200\n"
	excused := regexp.MustCompile(`WARNING: .* `+regexp.QuoteMeta(function)+`\+0x`).FindAllString(log, -1)
	return function != "" && len(excused) > 0 && len(excused) == strings.Count(log, "WARNING: ") && strings.HasSuffix(log, onlyWarnings)
}

func (m *Machine) order(job Job) (protocol.Job, error) {
	executable, err := os.Executable()
	if err != nil {
		return protocol.Job{}, err
	}
	dir, err := os.Getwd()
	for _, path := range []string{executable, dir, m.kernel.root} {
		if hidden := ownFolders.FindString(path + "/"); hidden != "" {
			err = fmt.Errorf("the guest has its own %s, and cannot see %s; keep the checkout, TMPDIR and XDG_CACHE_HOME elsewhere", hidden, path)
		}
	}
	path := "PATH=" + strings.Join(append([]string{os.Getenv("PATH")}, adminPath...), ":")
	return protocol.Job{
		Args:    append([]string{executable}, job.Args...),
		Env:     append(append(os.Environ(), path), job.Env...),
		Dir:     dir,
		Modules: m.kernel.modules(),
		Card:    m.device == MLX5,
		Seed:    []byte(rand.Text()),
	}, err
}

// Interruptible hands the first Ctrl-C or SIGTERM to a Job, so that it can end
// in its own way, and ends the context at the second.
func Interruptible(parent context.Context) (ctx context.Context, first <-chan os.Signal, stop func()) {
	ctx, cancel := context.WithCancelCause(parent)
	caught, passed := make(chan os.Signal, 2), make(chan os.Signal, 1)
	signal.Notify(caught, os.Interrupt, syscall.SIGTERM, syscall.SIGQUIT)
	go func() {
		var began time.Time
		for {
			select {
			case <-ctx.Done():
				return
			case s := <-caught:
				// Programs such as timeout send one signal twice in a row.
				if began.IsZero() {
					began = time.Now()
					passed <- s
				} else if time.Since(began) > 250*time.Millisecond {
					cancel(errors.New("interrupted"))
				}
			}
		}
	}()
	return ctx, passed, func() {
		signal.Stop(caught)
		cancel(nil)
	}
}
