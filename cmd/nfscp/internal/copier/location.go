package copier

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/verbena-rdma/verbena/internal/transport/hostport"
)

const urlForm = "nfs://HOST[:PORT]/PATH"

var (
	schemeForm = regexp.MustCompile(`^\s*([A-Za-z][A-Za-z0-9+.-]*)://`)
	// mountForm is HOST:/PATH, as mount and scp take it. One letter is a drive.
	mountForm = regexp.MustCompile(`^([^/]{2,}):(/.*)$`)
	// scpForm is [USER@]HOST:PATH, which is also a possible name of a file.
	scpForm = regexp.MustCompile(`^(?:[^/@]*@)?([^/]{2,}):(.*)$`)
)

// Location is one side of a copy.
type Location struct {
	text    string // as typed
	address string // of the server; empty on this machine
	path    string
}

// ParseLocations reads both sides, each nfs://HOST[:PORT]/PATH, a local path or "-".
func ParseLocations(sourceText, destText string) (source, dest Location, err error) {
	if source, err = parseLocation(sourceText); err != nil {
		return source, dest, err
	}
	if dest, err = parseLocation(destText); err != nil || source.address != "" || dest.address != "" {
		return source, dest, err
	}
	// With no server on either side, a copy that was meant for one would stay here.
	if parts := scpForm.FindStringSubmatch(destText); parts != nil {
		err = ambiguous(destText, "nfs://"+parts[1]+"/"+parts[2])
	}
	return source, dest, err
}

func ambiguous(text, url string) error {
	return fmt.Errorf("%q is ambiguous: write %s for a server, or ./%s for a local path", text, url, text)
}

func parseLocation(text string) (Location, error) {
	scheme := schemeForm.FindStringSubmatch(text)
	switch {
	case text == "":
		return Location{}, errors.New("a name is empty")
	case scheme == nil:
		if parts := mountForm.FindStringSubmatch(text); parts != nil {
			url := "nfs://" + parts[1] + parts[2]
			if strings.EqualFold(parts[1], "nfs") {
				url = urlForm
			}
			return Location{}, ambiguous(text, url)
		}
		return Location{text: text, path: text}, nil
	case !strings.EqualFold(scheme[1], "nfs"):
		return Location{}, fmt.Errorf("%q is neither %s nor a local path", text, urlForm)
	}
	address, name, _ := strings.Cut(text[len(scheme[0]):], "/")
	switch host, _, err := hostport.Split(address, 0); {
	case err != nil:
		return Location{}, err
	case host == "":
		return Location{}, fmt.Errorf("%q names no host: write %s", text, urlForm)
	case strings.Contains(host, "@"):
		return Location{}, fmt.Errorf("%q names a user, but NFS sends your own user ID: write %s", text, urlForm)
	}
	if name = path.Clean("/" + name)[1:]; name == "" {
		name = "."
	}
	return Location{text: text, address: address, path: name}, nil
}

func (l Location) isStream() bool { return l.text == "-" }

// wantsDirectory tells whether the name was typed as only a directory's can be.
func (l Location) wantsDirectory() bool {
	return os.IsPathSeparator(l.text[len(l.text)-1]) || l.base() == "."
}

// base is the name that the source gets in a directory. As with cp, it is "." for
// DIR/. and for a root, whose contents go straight there.
func (l Location) base() string {
	name := filepath.Base(l.text)
	if l.address != "" {
		name = path.Base(l.text)
	}
	if name == ".." || l.path == "." || os.IsPathSeparator(name[0]) {
		return "."
	}
	return name
}
