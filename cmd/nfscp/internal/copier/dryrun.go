package copier

import (
	"errors"
	"io/fs"

	"github.com/verbena-rdma/verbena/nfs4"
)

// dryRun is a destination that is looked at and never changed.
type dryRun struct {
	real directory // nil if the copy would make it
	name label
}

func (d dryRun) Lstat(name string) (fs.FileInfo, error) {
	if d.real == nil {
		return nil, fs.ErrNotExist
	}
	return d.real.Lstat(name)
}

func (d dryRun) open() (dirReader, error) {
	if d.real == nil {
		return nil, fs.ErrNotExist
	}
	return d.real.open()
}

func (d dryRun) enter(name string) (directory, error) {
	if _, err := d.Lstat(name); errors.Is(err, fs.ErrNotExist) {
		return dryRun{name: d.label(name)}, nil
	}
	dir, err := d.real.enter(name)
	return dryRun{dir, d.label(name)}, err
}

func (d dryRun) close() {
	if d.real != nil {
		d.real.close()
	}
}

func (d dryRun) label(name string) label         { return d.name.child(name) }
func (d dryRun) afterwards() (directory, func()) { return d, func() {} }

func (dryRun) put(_ string, _ nfs4.PutOptions, source *meter) error {
	source.advance(source.size())
	return nil
}

func (dryRun) Chmod(string, fs.FileMode) error              { return nil }
func (dryRun) CopyAttributes(string, nfs4.Attributes) error { return nil }
func (dryRun) Symlink(_, _ string) error                    { return nil }
func (dryRun) Rename(_, _ string) error                     { return nil }
func (dryRun) Remove(string) error                          { return nil }
func (dryRun) mkdir(string, fs.FileMode) error              { return nil }
func (dryRun) sync() error                                  { return nil }

// These two are for sources.
func (d dryRun) ReadLink(name string) (string, error) { return d.real.ReadLink(name) }
func (d dryRun) file(name string) content             { return d.real.file(name) }
