package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/cmd/nfscp/internal/copier"
	"github.com/verbena-rdma/verbena/internal/cli"
)

func (s *settings) runList(ctx context.Context, job *copier.Job) error {
	out := bufio.NewWriter(job.Stdout)
	err := job.List(ctx, func(e copier.Entry) (err error) {
		if s.json {
			_, err = fmt.Fprintln(out, entryRecord(e))
		} else {
			_, err = fmt.Fprintln(out, entryLine(e))
		}
		return err
	})
	if err = cmp.Or(err, out.Flush()); errors.Is(err, syscall.EPIPE) {
		return nil // as for head, which has seen enough
	}
	return err
}

func entryLine(e copier.Entry) string {
	line := fmt.Sprintf("%s %-8s %-8s %12d %s %s", modeLetters(e.Info.Mode()), e.Owner, e.Group, e.Info.Size(), e.Info.ModTime().Format(time.DateTime), e.Path)
	if e.Target != "" {
		line += " -> " + e.Target
	}
	return cli.Text(line)
}

var typeLetters = map[fs.FileMode]byte{
	0: '-', fs.ModeDir: 'd', fs.ModeSymlink: 'l', fs.ModeNamedPipe: 'p', fs.ModeSocket: 's', fs.ModeDevice: 'b', fs.ModeDevice | fs.ModeCharDevice: 'c',
}

// modeLetters are those of ls -l.
func modeLetters(mode fs.FileMode) []byte {
	letters := []byte(mode.Perm().String())
	letters[0] = cmp.Or(typeLetters[mode.Type()], '?')
	for i, bit := range []fs.FileMode{fs.ModeSetuid, fs.ModeSetgid, fs.ModeSticky} {
		switch x := &letters[3+3*i]; {
		case mode&bit == 0:
		case *x == 'x':
			*x = "sst"[i]
		default:
			*x = "SST"[i]
		}
	}
	return letters
}
