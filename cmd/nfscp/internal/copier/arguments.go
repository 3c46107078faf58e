package copier

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"
)

const (
	errIsSource     skipError = "is the source itself; name another destination"
	errNotRecursive skipError = "is a directory; add -r to copy it"
	errSameName     skipError = "has the name of an earlier source, and was not copied over it"
)

// source is what one argument leads to.
type source struct {
	Location
	volume volume
	content
	info fs.FileInfo // nil for standard input
}

func (s *source) isDir() bool  { return s.info != nil && s.info.IsDir() }
func (s *source) isLink() bool { return s.info != nil && s.info.Mode().Type() == fs.ModeSymlink }

// size is -1 if it is unknown.
func (s *source) size() int64 {
	if s.info != nil && s.info.Mode().IsRegular() {
		return s.info.Size()
	}
	return -1
}

// look describes an argument that is no stream.
func (r *run) look(l Location) (s *source, err error) {
	s = &source{Location: l}
	if s.volume, err = r.connect(l); err != nil {
		return nil, err
	}
	s.content = s.volume.file(l.path)
	if r.NoFollow && !l.wantsDirectory() && !r.Dest.isStream() {
		s.info, err = s.volume.Lstat(l.path)
	} else {
		s.info, err = s.volume.Stat(l.path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		err = withCure(err, s.volume.whyMissing(l.path))
	}
	return s, s.label.blame(err)
}

func (r *run) findSource(l Location) (*source, error) {
	if l.isStream() {
		return &source{Location: l, content: streamContent("standard input", r.openStdin)}, nil
	}
	s, err := r.look(l)
	switch {
	case err != nil:
		return nil, err
	case s.isDir() && !r.Recursive:
		return nil, s.label.blame(errNotRecursive)
	case s.isDir() || s.isLink() || s.info.Mode().IsRegular():
		return s, nil
	case l.address != "":
		return nil, s.label.blame(errSpecial)
	}
	s.content = streamContent(s.label, func() (io.Reader, error) {
		file, err := r.openStream(l.path, os.O_RDONLY)
		return stream{ctx: r.ctx, r: file}, err
	})
	return s, nil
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
		r.atEnd(file.Close)
	}
	return file, err
}

func (r *run) copy() error {
	if len(r.Sources) > 1 {
		return r.copySeveral()
	}
	s, err := r.findSource(r.Sources[0])
	if err != nil {
		return err
	}
	if r.Dest.isStream() {
		return r.copyToStdout(s)
	}
	existing, err := r.findDest()
	dest, into := label(r.Dest.text), r.goesInto(existing)
	switch {
	case err != nil:
		return err
	case into && s.isStream():
		return dest.blame(errors.New("is a directory, and standard input has no name to get there; add one"))
	case into || s.isDir():
	case r.Dest.wantsDirectory():
		return dest.blame(errors.New("there is no such directory; make it, add --mkpath, or leave out the last slash to name a file"))
	case existing != nil && !existing.Mode().IsRegular() && r.Dest.address == "" && !s.isLink():
		return r.copyToDevice(s, existing) // a rename would put a file in the place of /dev/null
	}
	parent, name := r.Dest.path, s.base()
	if !into {
		if parent, name, err = r.to.split(r.Dest.path); err != nil {
			return r.to.label(r.Dest.path).blame(err)
		}
	}
	return r.inDest(parent, []*source{s}, func(dir target) error { return r.copySource(s, dir, name) })
}

func (r *run) copySeveral() error {
	switch existing, err := r.findDest(); {
	case err != nil:
		return err
	case !r.goesInto(existing):
		return label(r.Dest.text).blame(errors.New("is no directory, which several sources need; make it, or add --mkpath"))
	}
	var sources []*source
	names := map[string]bool{} // whether each is a directory, since those are merged
	for _, l := range r.Sources {
		s, err := r.findSource(l)
		if wasDir, taken := names[l.base()]; err == nil && taken && (!wasDir || !s.isDir()) {
			err = s.label.blame(errSameName)
		}
		if r.note(err); r.ctx.Err() != nil {
			return r.ctx.Err()
		} else if err == nil {
			sources, names[l.base()] = append(sources, s), s.isDir()
		}
	}
	return r.inDest(r.Dest.path, sources, func(dir target) error {
		var running sync.WaitGroup
		for _, s := range sources {
			work := func() { r.note(r.copySource(s, dir, s.base())) }
			switch {
			case r.ctx.Err() != nil:
			case s.isDir(): // in order, since the later of two that are merged wins
				running.Wait()
				work()
			default:
				r.start(&running, false, work)
			}
		}
		running.Wait()
		return r.ctx.Err()
	})
}

// findDest connects to the destination and returns what it is, or nil.
func (r *run) findDest() (info fs.FileInfo, err error) {
	if r.to, err = r.connect(r.Dest); err != nil {
		return nil, err
	}
	if info, err = r.to.Stat(r.Dest.path); errors.Is(err, fs.ErrNotExist) {
		return nil, nil //nolint:nilnil // that is no failure here
	}
	return info, r.to.label(r.Dest.path).blame(err)
}

// goesInto tells whether the destination is, or is to be made, a directory for the copies.
func (r *run) goesInto(existing fs.FileInfo) bool {
	if existing != nil {
		return existing.IsDir()
	}
	return r.MakePath && (r.Dest.wantsDirectory() || len(r.Sources) > 1)
}

// inDest runs act with the directory that takes the sources.
func (r *run) inDest(path string, sources []*source, act func(target) error) error {
	dir, err := r.openDest(path)
	if errors.Is(err, fs.ErrNotExist) {
		err = withCure(err, r.to.whyMissing(r.Dest.path))
		err = withCure(err, "make the directory first, or add --mkpath")
	}
	if err != nil {
		return r.to.label(path).blame(err)
	}
	defer dir.close()
	var size int64
	for _, s := range sources {
		if size += s.size(); s.size() < 0 {
			size = -1
			break
		}
	}
	r.Observer.Begin(size)
	to := target{directory: dir}
	if slices.ContainsFunc(sources, func(s *source) bool { return !s.isDir() }) {
		if info, err := dir.Lstat("."); err == nil {
			to.borrowWrite(info)
		}
		r.survey(&to, entriesWorthSurveying(size))
	}
	err = act(to)
	return cmp.Or(err, dir.label(".").blame(to.finish()))
}

func (r *run) openDest(path string) (directory, error) {
	dir, err := r.to.directory(path)
	switch missing := r.MakePath && errors.Is(err, fs.ErrNotExist); {
	case missing && r.DryRun:
		return dryRun{name: r.to.label(path)}, nil
	case missing:
		if err := r.to.mkdirAll(path); err != nil {
			return nil, err
		}
		return r.to.directory(path)
	case r.DryRun && err == nil:
		return dryRun{dir, dir.label(".")}, nil
	}
	return dir, err
}

func (r *run) copySource(s *source, dir target, name string) error {
	switch {
	case s.isDir():
		return r.copyTree(s, dir, name)
	case r.isSource(s, func() (fs.FileInfo, error) { return dir.Lstat(name) }):
		return dir.label(name).blame(errIsSource)
	case s.isLink():
		link, err := s.volume.ReadLink(s.path)
		if err != nil {
			return s.label.blame(err)
		}
		return r.putLink(dir, name, link, s.info)
	}
	return r.putFile(dir, name, r.newMeter(s.content, s.info))
}

// isSource tells whether the destination is the source's own file.
func (r *run) isSource(s *source, statDest func() (fs.FileInfo, error)) bool {
	if s.size() < 0 && !s.isLink() || s.address != r.Dest.address {
		return false
	}
	dest, err := statDest()
	return err == nil && sameFile(s.info, dest)
}

func (r *run) copyToStdout(s *source) error {
	const dest label = "standard output"
	if s.isDir() {
		return s.label.blame(errors.New("is a directory, which cannot go to standard output"))
	}
	if file, ok := r.Stdout.(*os.File); ok && r.isSource(s, func() (fs.FileInfo, error) { return statOpen(file) }) {
		return dest.blame(errIsSource)
	}
	return r.pour(s, r.Stdout, dest)
}

func (r *run) copyToDevice(s *source, device fs.FileInfo) error {
	dest := label(r.Dest.text)
	if r.DryRun {
		return r.pour(s, nil, dest)
	}
	file, err := r.openStream(r.Dest.path, os.O_WRONLY)
	if err != nil {
		return dest.blame(err)
	}
	if err := r.pour(s, file, dest); err != nil || device.Mode().Type() != fs.ModeDevice {
		return err
	}
	return dest.blame(file.Sync())
}

func (r *run) pour(s *source, w io.Writer, dest label) error {
	r.Observer.Begin(s.size())
	m := r.newMeter(s.content, s.info)
	if r.DryRun {
		return r.copied(dest, m.size(), nil)
	}
	err := m.writeTo(stream{ctx: r.ctx, w: w}, dest)
	return r.copied(dest, m.moved, err)
}
