// Package copier is the work of nfscp: it copies a file or a tree between NFS
// servers, this machine and streams.
package copier

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/verbena-rdma/verbena/nfs4"
)

// Observer follows a copy. Its methods are called from many goroutines.
type Observer interface {
	// Begin gives the number of bytes to come, or -1 if that is unknown.
	Begin(size int64)
	// Moved counts bytes. It counts back when a file starts again.
	Moved(bytes int64)
	// Copied gives a file or link that has its name.
	Copied(dest string)
	// Problem reports a failure that Run does not return.
	Problem(err error)
}

// Job is one copy. Every field must be set.
type Job struct {
	Source, Dest Location
	Recursive    bool
	// Force replaces a file that is read-only, or whose access cannot be kept.
	Force    bool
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
	ctx      context.Context
	abort    context.CancelCauseFunc
	from, to volume
	cleanups []func() error
}

// Run makes the copy.
func (j *Job) Run(ctx context.Context) error {
	r := &run{Job: j}
	r.ctx, r.abort = context.WithCancelCause(ctx)
	defer r.abort(nil)
	err := r.copy()
	for _, cleanup := range r.cleanups {
		_ = cleanup() // all that matters is committed by now
	}
	if err != nil && ctx.Err() != nil {
		r.reportLeftover(err)
		return ErrInterrupted
	}
	return err
}

func (r *run) reportLeftover(err error) {
	if errors.As(err, new(*nfs4.LeftoverError)) {
		r.Observer.Problem(err)
	}
}

func (r *run) connect(l Location) (volume, error) {
	if l.address == "" {
		return machine{}, nil
	}
	client, err := r.Dial(r.ctx, l.address)
	if err != nil {
		return nil, err
	}
	r.cleanups = append(r.cleanups, client.Close)
	return newRemote(r.ctx, client.FS(r.ctx), r.Umask, label("nfs://"+l.address+"/")), nil
}

func (r *run) copy() (err error) {
	if r.from, err = r.connect(r.Source); err != nil {
		return err
	}
	if r.Source.isStream() {
		return r.copyFile(streamContent("standard input", r.openStdin), nil)
	}
	source := r.from.file(r.Source.path)
	info, err := r.from.stat(r.Source.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return source.label.blame(withCure(err, r.from.whyMissing(r.Source.path)))
	case err != nil:
		return source.label.blame(err)
	case info.IsDir() && !r.Recursive:
		return source.label.blame(errors.New("is a directory; add -r to copy it"))
	case info.IsDir() && r.Dest.isStream():
		return source.label.blame(errors.New("is a directory, which cannot go to standard output"))
	case info.IsDir():
		return r.copyTree(info)
	case info.Mode().IsRegular():
		return r.copyFile(source, info)
	case r.Source.address != "":
		return source.label.blame(errSpecial)
	}
	return r.copyFile(streamContent(source.label, func() (io.Reader, error) {
		file, err := r.openStream(r.Source.path, os.O_RDONLY)
		return stream{ctx: r.ctx, r: file}, err
	}), info)
}

func (r *run) openStdin() (io.Reader, error) {
	if file, ok := r.Stdin.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			return watch(file, nil)
		}
	}
	return stream{ctx: r.ctx, r: r.Stdin}, nil
}

// openStream opens a local pipe or device, which may wait for its other end.
func (r *run) openStream(path string, flag int) (*os.File, error) {
	file, err := abandonable(r.ctx, func() (*os.File, error) { return os.OpenFile(path, flag, 0) })
	if err == nil {
		r.cleanups = append(r.cleanups, file.Close)
	}
	return file, err
}

// copyFile copies the one file of a job. Standard input has no info.
func (r *run) copyFile(source content, info fs.FileInfo) error {
	size, perm := int64(-1), fs.FileMode(0o666)
	if info != nil {
		perm = info.Mode().Perm()
	}
	if info != nil && info.Mode().IsRegular() {
		size = info.Size()
	}
	m := &meter{ctx: r.ctx, source: source, observer: r.Observer}
	if r.Dest.isStream() {
		const dest label = "standard output"
		if file, ok := r.Stdout.(*os.File); ok && r.isSource(info, file.Stat) {
			return dest.blame(errIsSource)
		}
		return r.pour(m, size, r.Stdout, dest)
	}
	existing, err := r.findDest()
	dest := label(r.Dest.text)
	switch isDir := existing != nil && existing.IsDir(); {
	case err != nil:
		return err
	case isDir && r.Source.isStream():
		return dest.blame(errors.New("is a directory, and standard input has no name to get there; add one"))
	case !isDir && r.Dest.wantsDirectory():
		return dest.blame(errors.New("there is no such directory; make it, or leave out the last slash to name a file"))
	case !isDir && existing != nil && !existing.Mode().IsRegular() && r.Dest.address == "":
		// A rename would put a file in the place of /dev/null.
		file, err := r.openStream(r.Dest.path, os.O_WRONLY)
		if err != nil {
			return dest.blame(err)
		}
		if err := r.pour(m, size, file, dest); err != nil || existing.Mode().Type() != fs.ModeDevice {
			return err
		}
		return dest.blame(file.Sync())
	}
	return r.inDest(existing, func(dir *target, name string) error {
		if r.isSource(info, func() (fs.FileInfo, error) { return dir.Lstat(name) }) {
			return dir.label(name).blame(errIsSource)
		}
		r.Observer.Begin(size)
		if info, err := dir.Lstat("."); err == nil {
			dir.borrowWrite(info)
		}
		return r.putFile(*dir, name, perm, m)
	})
}

var errIsSource = errors.New("is the source itself; name another destination")

// isSource tells whether the destination is the file that source, if set, describes.
func (r *run) isSource(source fs.FileInfo, statDest func() (fs.FileInfo, error)) bool {
	if source == nil || !source.Mode().IsRegular() || r.Source.address != r.Dest.address {
		return false
	}
	dest, err := statDest()
	return err == nil && sameFile(source, dest)
}

func (r *run) pour(m *meter, size int64, w io.Writer, dest label) error {
	r.Observer.Begin(size)
	return r.copied(dest, m.writeTo(stream{ctx: r.ctx, w: w}, dest))
}

// findDest connects to the destination and returns what it is, or nil.
func (r *run) findDest() (info fs.FileInfo, err error) {
	if r.to, err = r.connect(r.Dest); err != nil {
		return nil, err
	}
	if info, err = r.to.stat(r.Dest.path); errors.Is(err, fs.ErrNotExist) {
		return nil, nil //nolint:nilnil // that is no failure here
	}
	return info, r.to.label(r.Dest.path).blame(err)
}

// inDest runs act with the directory and the name that the copy gets.
func (r *run) inDest(existing fs.FileInfo, act func(dir *target, name string) error) (err error) {
	parent, name := r.Dest.path, r.Source.base()
	if existing == nil || !existing.IsDir() {
		if parent, name, err = r.to.split(r.Dest.path); err != nil {
			return r.to.label(r.Dest.path).blame(err)
		}
	}
	dir, err := r.to.directory(parent)
	if errors.Is(err, fs.ErrNotExist) {
		err = withCure(err, cmp.Or(r.to.whyMissing(r.Dest.path), "make the directory first"))
	}
	if err != nil {
		return r.to.label(parent).blame(err)
	}
	defer dir.close()
	to := &target{directory: dir}
	err = act(to, name)
	return cmp.Or(err, dir.label(".").blame(to.finish()))
}
