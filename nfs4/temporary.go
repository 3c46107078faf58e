package nfs4

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/internal/tempname"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// temporary is a file under the name that it has until it is whole.
type temporary struct {
	file *File
	dir  place
	name string
}

func (p *put) newTemporary(dir place) *temporary {
	file, _ := p.fs.newFile(p.name, os.O_WRONLY|os.O_CREATE|os.O_EXCL) // the flags are valid
	return &temporary{file, dir, tempname.New()}
}

// touch shows that the file is still being written. A failure can only get it removed, which
// its Put then reports.
func (t *temporary) touch() {
	_ = t.file.fs.setAttr(t.file.handle, settable{mask: attrSetAccessed})
}

// publish gives the committed file its name. If a restart takes the reply, the
// temporary name tells whether it worked.
func (t *temporary) publish(base string) error {
	f := t.file.fs
	for attempt := 1; ; attempt++ {
		unknown := f.rename(lingering, t.dir, t.name, t.dir, base)
		if !errors.Is(unknown, errSessionLost) {
			return unknown
		}
		_, _, err := f.lookup(t.dir.child(t.name))
		if refused(err, StatusNoEnt) {
			if h, _, err := f.lookup(t.dir.child(base)); err == nil && h == t.file.handle {
				return nil
			}
		}
		if err != nil || attempt > maxLosses {
			return unknown
		}
	}
}

// discard returns cause, after removing the file if that is an error.
func (t *temporary) discard(cause error) error {
	if cause == nil {
		return nil
	}
	// Only a restart is worth waiting out when the Put has failed anyway.
	limit := 10 * cleanupTimeout
	if errors.Is(cause, errSessionLost) {
		limit = maxDelay
	}
	if t.remove(cause, limit) != nil {
		return &LeftoverError{Name: t.name, Err: cause}
	}
	return cause
}

// remove closes and removes the file, if the failure may have left one.
func (t *temporary) remove(cause error, limit time.Duration) error {
	file := t.file
	if file.state == (stateID{}) && !errors.Is(cause, oncrpc.ErrOutcomeUnknown) && !errors.Is(cause, ErrBadReply) {
		return nil
	}
	ctx, stop := linger(file.fs.ctx)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if file.handle != "" && !file.closed.Swap(true) {
		file.release(ctx)
	}
	// No other file has the name, so it can be removed twice.
	if err := file.fs.WithContext(ctx).remove(repeatable, t.dir, t.name); !refused(err, StatusNoEnt) {
		return err
	}
	return nil
}
