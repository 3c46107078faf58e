// Package copier is the work of nfscp: it lists and copies files and trees on NFS
// servers, this machine and streams.
package copier

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/nfs4"
)

// Observer follows a job. Its methods are called from many goroutines.
type Observer interface {
	// Begin gives the number of bytes to come, or -1 if that is unknown.
	Begin(size int64)
	// Moved counts bytes. It counts back when a file starts again.
	Moved(bytes int64)
	// Copied gives a file or link that has its name, and its size.
	Copied(dest string, size int64)
	// Skipped counts one that was up to date.
	Skipped()
	// Removed gives a temporary file that an earlier copy had left.
	Removed(name string)
	// Problem reports a failure that the job does not return.
	Problem(err error)
}

// Options are as cp's and rsync's flags of those names.
type Options struct {
	Recursive, Preserve, Update, DryRun, MakePath bool
	// NoFollow copies a source that is itself a symbolic link as one.
	NoFollow bool
	// Force replaces a file that is read-only, or whose access cannot be kept.
	Force bool
}

// Job is one copy or listing. Every field must be set, but a listing has no Dest.
type Job struct {
	Sources []Location
	Dest    Location
	Options
	Umask    fs.FileMode
	Stdin    io.Reader
	Stdout   io.Writer
	Dial     func(ctx context.Context, address string) (*nfs4.Client, error)
	Observer Observer
}

// ErrInterrupted is the outcome of a job whose context ended.
var ErrInterrupted = errors.New("interrupted; no file was left half written under its name")

// run is the state of a running job.
type run struct {
	*Job
	ctx     context.Context
	abort   context.CancelCauseFunc
	volumes map[string]volume // by address
	to      volume

	files, directories chan struct{} // count those in progress
	problems           atomic.Int64
	indexed            atomic.Int64 // names in the indexes of all targets

	mu       sync.Mutex
	cleanups []func() error
}

// Run makes the copy.
func (j *Job) Run(ctx context.Context) error { return j.do(ctx, "copied", (*run).copy) }

func (j *Job) do(ctx context.Context, verb string, work func(*run) error) error {
	r := &run{
		Job: j, volumes: map[string]volume{"": machine{}},
		files: make(chan struct{}, filesAtOnce), directories: make(chan struct{}, directoriesAtOnce),
	}
	r.ctx, r.abort = context.WithCancelCause(ctx)
	defer r.abort(nil)
	err := work(r)
	switch problems := r.problems.Load(); {
	case err != nil && r.ctx.Err() != nil:
		if ctx.Err() != nil {
			r.reportLeftover(err)
			err = ErrInterrupted
		} else {
			err = context.Cause(r.ctx)
		}
	case err == nil && problems > 0 && len(j.Sources) == 1:
		err = fmt.Errorf("%d of the entries of %s could not be %s", problems, j.Sources[0].text, verb)
	case err == nil && problems > 0:
		err = fmt.Errorf("%d of the sources and their entries could not be %s", problems, verb)
	}
	for _, cleanup := range r.cleanups {
		_ = cleanup() // all that matters is committed by now
	}
	return err
}

func (r *run) atEnd(cleanup func() error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cleanups = append(r.cleanups, cleanup)
}

func (r *run) connect(l Location) (volume, error) {
	if v := r.volumes[l.address]; v != nil {
		return v, nil
	}
	client, err := r.Dial(r.ctx, l.address)
	if err != nil {
		return nil, err
	}
	r.atEnd(client.Close)
	r.volumes[l.address] = newRemote(r.ctx, client.FS(r.ctx), r.Umask, label("nfs://"+l.address+"/"))
	return r.volumes[l.address], nil
}

// entryErrors concern one entry. EREMOTE is a referral to another server.
var entryErrors = []error{
	fs.ErrPermission, fs.ErrNotExist, fs.ErrExist, nfs4.ErrChanged, syscall.ESTALE, syscall.ENAMETOOLONG, syscall.EINVAL,
	syscall.EREMOTE, syscall.ENOTDIR, syscall.EISDIR, syscall.ELOOP, syscall.EBUSY, syscall.EFBIG,
}

// note goes on after a failure that concerns one entry, as cp does. Any other, such
// as a full disk, ends the job.
func (r *run) note(err error) {
	switch {
	case err == nil:
	case r.ctx.Err() != nil:
		r.reportLeftover(err)
	case errors.As(err, new(skipError)), slices.ContainsFunc(entryErrors, func(target error) bool { return errors.Is(err, target) }):
		r.problems.Add(1)
		r.Observer.Problem(err)
	default:
		r.abort(err)
	}
}

func (r *run) reportLeftover(err error) {
	if errors.As(err, new(*nfs4.LeftoverError)) {
		r.Observer.Problem(err)
	}
}
