package guest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
)

// process is a running QEMU.
type process struct {
	cmd     *exec.Cmd
	dir     string // its working folder
	stderr  bytes.Buffer
	sockets []*os.File // our ends
	monitor monitor
	card    *slot // nil in a guest with rxe

	in      *json.Decoder
	sending sync.Mutex
	out     *json.Encoder
}

// start wakes the guest from its snapshot, or else boots it. Either way init
// is then waiting for a job.
func (m *Machine) start(ctx context.Context, shared string) (*process, error) {
	path, err := lookPath(qemu)
	if err != nil {
		return nil, err
	}
	p := &process{cmd: exec.CommandContext(ctx, path, m.args(shared)...)}
	snapshot, err := os.Open(filepath.Join(m.dir, snapshotFile))
	cold := err != nil
	if !cold {
		p.cmd.Args = append(p.cmd.Args, "-incoming", fmt.Sprint("fd:", p.pass(snapshot)))
	}
	err = p.launch(m)
	for _, passed := range p.cmd.ExtraFiles {
		_ = passed.Close()
	}
	if err == nil && cold && p.in.Decode(new(protocol.Message)) != nil {
		err = p.died(ctx, "while it booted")
	}
	if err != nil {
		return nil, errors.Join(err, p.stop())
	}
	return p, nil
}

func (p *process) launch(m *Machine) (err error) {
	var fd int
	if p.monitor.socket, fd, err = p.addSocket(); err != nil {
		return err
	}
	p.cmd.Args = append(p.cmd.Args, "-chardev", fmt.Sprint("socket,id=monitor,fd=", fd), "-mon", "monitor,mode=control")
	if m.device == MLX5 {
		if err := p.addCard(m.card); err != nil {
			return err
		}
	}
	if p.dir, err = os.MkdirTemp("", "verbena-qemu"); err != nil {
		return err
	}
	p.cmd.Dir, p.cmd.Stderr, p.cmd.SysProcAttr = p.dir, &p.stderr, detached()
	stdin, inErr := p.cmd.StdinPipe()
	stdout, outErr := p.cmd.StdoutPipe()
	p.in, p.out = json.NewDecoder(stdout), json.NewEncoder(stdin)
	return errors.Join(inErr, outErr, p.cmd.Start())
}

// pass hands a file to QEMU, and returns the descriptor that it has there.
func (p *process) pass(file *os.File) (fd int) {
	const standardFiles = 3
	p.cmd.ExtraFiles = append(p.cmd.ExtraFiles, file)
	return standardFiles + len(p.cmd.ExtraFiles) - 1
}

// addSocket returns a socket, and the descriptor of its other end in QEMU.
func (p *process) addSocket() (ours *os.File, fd int, err error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, 0, err
	}
	p.sockets = append(p.sockets, ours)
	return ours, p.pass(theirs), nil
}

// send passes a job or a notice to init. It is safe for concurrent use.
func (p *process) send(message any) error {
	p.sending.Lock()
	defer p.sending.Unlock()
	return p.out.Encode(message)
}

func (p *process) kill() {
	if p.cmd.Process != nil {
		_ = p.cmd.Process.Kill()
		_ = p.cmd.Wait()
	}
}

// stop ends the guest, and returns what its card has to say.
func (p *process) stop() (err error) {
	if p.kill(); p.card != nil {
		err = p.card.verdict()
	}
	for _, socket := range p.sockets {
		_ = socket.Close()
	}
	_ = os.RemoveAll(p.dir)
	return err
}

// died explains an early end with the last words of QEMU and the kernel.
func (p *process) died(ctx context.Context, when string) error {
	p.kill()
	console, _ := os.ReadFile(filepath.Join(p.dir, consoleFile))
	err := fmt.Errorf("the guest stopped %s\n%s%s", when, p.stderr.Bytes(), excerpt(console))
	return errors.Join(context.Cause(ctx), err)
}

var faultLine = regexp.MustCompile(`(WARNING|BUG|Oops): `)

// excerpt returns the part of a kernel's log around its first fault, or else its end.
func excerpt(log []byte) string {
	const length, before = 120, 10
	lines := slices.Collect(strings.Lines(strings.ReplaceAll(string(log), "\r", "")))
	start := len(lines) - length
	if first := slices.IndexFunc(lines, faultLine.MatchString); first >= 0 {
		start = min(start, first-before)
	}
	lines = lines[max(0, start):]
	return strings.Join(lines[:min(len(lines), length)], "")
}

// snapshot boots the guest and saves it, waiting for its job, in m.dir.
func (m *Machine) snapshot(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	p, err := m.start(ctx, m.dir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.stop()) }()
	// The link keeps the cache's path out of the shell command.
	if err := os.Symlink(filepath.Join(m.dir, snapshotFile), filepath.Join(p.dir, snapshotFile)); err != nil {
		return err
	}
	if _, err := p.monitor.execute("migrate-set-parameters", map[string]any{"max-bandwidth": int64(1e11)}); err != nil {
		return err
	}
	if _, err := p.monitor.execute("migrate", map[string]any{"uri": "exec:cat >" + snapshotFile + " && : >saved"}); err != nil {
		return err
	}
	for ; ; time.Sleep(20 * time.Millisecond) {
		status, err := p.monitor.execute("query-migrate", nil)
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
