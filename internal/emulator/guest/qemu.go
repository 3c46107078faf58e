package guest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
)

// process is a running QEMU.
type process struct {
	cmd    *exec.Cmd
	dir    string // its working folder
	stderr bytes.Buffer
	in     *json.Decoder
	out    *json.Encoder
}

// start wakes the guest from its snapshot, or else boots it. Either way init
// is then waiting for a job.
func (m *Machine) start(ctx context.Context, shared string, extra ...string) (*process, error) {
	path, err := lookPath(qemu)
	if err != nil {
		return nil, err
	}
	p := &process{cmd: exec.CommandContext(ctx, path, append(m.args(shared), extra...)...)}
	snapshot, err := os.Open(filepath.Join(m.dir, snapshotFile))
	cold := err != nil
	if !cold {
		defer func() { _ = snapshot.Close() }()
		p.cmd.ExtraFiles = []*os.File{snapshot}
		p.cmd.Args = append(p.cmd.Args, "-incoming", "fd:3")
	}
	if p.dir, err = os.MkdirTemp("", "verbena-qemu"); err != nil {
		return nil, err
	}
	p.cmd.Dir, p.cmd.Stderr, p.cmd.SysProcAttr = p.dir, &p.stderr, detached()
	stdin, inErr := p.cmd.StdinPipe()
	stdout, outErr := p.cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, p.cmd.Start()); err != nil {
		p.stop()
		return nil, err
	}
	p.in, p.out = json.NewDecoder(stdout), json.NewEncoder(stdin)
	if cold {
		var ready protocol.Message
		if err := p.in.Decode(&ready); err != nil {
			defer p.stop()
			return nil, p.died(ctx, "while it booted")
		}
	}
	return p, nil
}

func (p *process) kill() {
	if p.cmd.Process != nil {
		_ = p.cmd.Process.Kill()
		_ = p.cmd.Wait()
	}
}

func (p *process) stop() {
	p.kill()
	_ = os.RemoveAll(p.dir)
}

// died explains an early end with the last words of QEMU and the kernel.
func (p *process) died(ctx context.Context, when string) error {
	p.kill()
	console, _ := os.ReadFile(filepath.Join(p.dir, consoleFile))
	err := fmt.Errorf("the guest stopped %s\n%s%s", when, p.stderr.Bytes(), lastLines(console))
	return errors.Join(context.Cause(ctx), err)
}

func lastLines(log []byte) string {
	lines := slices.Collect(strings.Lines(strings.ReplaceAll(string(log), "\r", "")))
	return strings.Join(lines[max(0, len(lines)-120):], "")
}

// snapshot boots the guest and saves it, waiting for its job, in m.dir.
func (m *Machine) snapshot(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	p, err := m.start(ctx, m.dir, "-qmp", "unix:monitor,server=on,wait=off")
	if err != nil {
		return err
	}
	defer p.stop()
	// The link keeps the cache's path out of the shell command.
	if err := os.Symlink(filepath.Join(m.dir, snapshotFile), filepath.Join(p.dir, snapshotFile)); err != nil {
		return err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", filepath.Join(p.dir, "monitor"))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	in := json.NewDecoder(conn)
	for _, command := range []string{
		`{"execute": "qmp_capabilities"}`,
		`{"execute": "migrate-set-parameters", "arguments": {"max-bandwidth": 100000000000}}`,
		`{"execute": "migrate", "arguments": {"uri": "exec:cat >` + snapshotFile + ` && : >saved"}}`,
	} {
		if _, err := monitor(conn, in, command); err != nil {
			return err
		}
	}
	for ; ; time.Sleep(20 * time.Millisecond) {
		status, err := monitor(conn, in, `{"execute": "query-migrate"}`)
		if err != nil {
			return err
		}
		if status == "failed" {
			return p.died(ctx, "while it was saved")
		}
		if _, err := os.Stat(filepath.Join(p.dir, "saved")); err == nil && status == "completed" {
			return nil
		}
	}
}

// monitor sends one QMP command, and returns the status in its answer, if any.
func monitor(conn net.Conn, in *json.Decoder, command string) (string, error) {
	if _, err := fmt.Fprintln(conn, command); err != nil {
		return "", err
	}
	for {
		var answer struct {
			Return *struct{ Status string }
			Error  *struct{ Desc string }
		}
		switch err := in.Decode(&answer); {
		case err != nil:
			return "", fmt.Errorf("QEMU's monitor: %w", err)
		case answer.Error != nil:
			return "", fmt.Errorf("QEMU's monitor: %s", answer.Error.Desc)
		case answer.Return != nil:
			return answer.Return.Status, nil
		}
	}
}
