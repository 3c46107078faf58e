//go:build linux

package faults

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// childVariable holds the order of a process that a test started.
const childVariable = "VERBENA_FAULTS_CHILD"

type order struct {
	Serve bool
	Plan  plan
}

// child is a client or server in a process of its own, as an ordinary user with
// the usual 8 MiB of locked memory.
type child struct {
	scene *scene
	cmd   *exec.Cmd
	input io.Closer
	wait  func() error
}

// spawn returns when the child listens, or has connected.
func (s *scene) spawn(serve bool) *child {
	s.Helper()
	encoded, err := json.Marshal(order{serve, s.plan})
	must.OK(s.T, err)
	cmd := rdmatest.Command(s, 8<<20, "/proc/self/exe")
	cmd.Env, cmd.ExtraFiles, cmd.Stderr = append(os.Environ(), childVariable+"="+string(encoded)), []*os.File{s.journalFile}, os.Stderr
	c := &child{scene: s, cmd: cmd, wait: sync.OnceValue(cmd.Wait)}
	c.input, err = cmd.StdinPipe()
	must.OK(s.T, err)
	output, err := cmd.StdoutPipe()
	must.OK(s.T, err)
	must.OK(s.T, cmd.Start())
	s.Cleanup(func() { _ = c.wait() })
	s.finish("a child's start", func() error {
		_, err := output.Read(make([]byte, 1))
		return err
	})
	return c
}

func (c *child) signal(signal syscall.Signal) {
	c.scene.Helper()
	must.OK(c.scene.T, c.cmd.Process.Signal(signal))
}

func (c *child) kill() {
	c.scene.Helper()
	c.signal(syscall.SIGKILL)
	c.scene.finish("a killed child's end", func() error {
		if err := c.wait(); c.cmd.ProcessState.Exited() {
			return fmt.Errorf("it had ended by itself: %v", err)
		}
		return nil
	})
}

// stop has the child close what it has, which must leave nothing pinned.
func (c *child) stop() {
	c.scene.Helper()
	c.scene.finish("a child's orderly end", func() error { return errors.Join(c.input.Close(), c.wait()) })
}

// runChild works until its input ends.
func runChild(encoded string) error {
	var o order
	if err := json.Unmarshal([]byte(encoded), &o); err != nil {
		return err
	}
	const firstExtraFile = 3
	j, _, err := mapJournal(os.NewFile(firstExtraFile, "journal"))
	if err != nil {
		return err
	}
	stop, err := o.start(j)
	if err != nil {
		return err
	}
	fmt.Println()
	_, _ = io.Copy(io.Discard, os.Stdin)
	if err := stop(); err != nil {
		return err
	}
	if pinned := sys.Host().Ledger().Pinned(); pinned != 0 {
		return fmt.Errorf("%d bytes are still pinned", pinned)
	}
	return nil
}

func (o order) start(j *journal) (stop func() error, err error) {
	if o.Serve {
		server, err := rpcrdma.Listen(context.Background(), o.Plan.Listen, j, nil)
		if err != nil {
			return nil, err
		}
		go func() { _ = server.Serve() }()
		return server.Close, nil
	}
	client, err := o.Plan.dial(nil)
	if err != nil {
		return nil, err
	}
	l := newLoad(j, client, o.Plan.Deadline).start()
	return func() error { return errors.Join(l.stop(), client.Close()) }, nil
}
